"""Which split is taken, and that no model is judged on what it learned from."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet

import toys
import yoao
from detectors import write_coco
from files import levels_of, noise, png, save
from runs import summary
from yoao.data.overlap import apart
from yoao.data.scenes import scenes_for_training, scenes_of
from yoao.data.splits import for_training

SPLITS = {"train": noise(30, 1), "val": noise(5, 2), "test": noise(10, 3)}
NAMES = "ant", "bee", "cat", "dog", "eel"
TRAINING = "--eps", "1/255", "--epochs", "1"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(*kinds):
    return [(k, i, x, i % 5) for k in kinds or SPLITS for i, x in enumerate(SPLITS[k])]


def arrays(images, labels):
    def write():
        content = {images.format(k): x for k, x in SPLITS.items()}
        content |= {labels.format(k): np.arange(len(x)) % 5 for k, x in SPLITS.items()}
        np.savez("set.npz", **content)
        return "set.npz"

    return write


def folders(pattern):
    def write():
        for kind, i, x, y in rows():
            save("set/" + pattern.format(kind=kind, Kind=kind.title(), name=NAMES[y], i=i), x)
        return "set"

    return write


def shards(pattern):
    def write():
        for kind, images in SPLITS.items():
            for part, chosen in enumerate(np.array_split(range(len(images)), 2)):
                (path := Path("set", pattern.format(kind, part))).parent.mkdir(0o777, True, True)
                cells = [{"bytes": png(images[i]), "path": None} for i in chosen]
                parquet.write_table(pyarrow.table({"image": cells, "label": chosen % 5}), path)
        return "set"

    return write


def table_with_a_column():
    for kind, i, x, _ in rows():
        save(f"set/images/{kind}{i}.png", x)
    lines = (f"{kind}{i}.png,{y},{kind.title()}\n" for kind, i, _, y in rows())
    Path("set/all.csv").write_text("file,label,split\n" + "".join(lines))
    return "set/all.csv"


def a_table_each():
    for kind, images in SPLITS.items():
        for i, x in enumerate(images):
            save(f"set/{kind}/{i}.png", x)
        lines = (f"{i},{NAMES[i % 5]}\n" for i in range(len(images)))
        Path(f"set/{kind}.csv").write_text("id,label\n" + "".join(lines))
    return "set"


def a_table_within_each():
    a_table_each()
    for kind in SPLITS:
        Path(f"set/{kind}.csv").rename(f"set/{kind}/metadata.csv")
    return "set"


def a_table_for_the_test_split_alone():
    a_table_each()
    for kind, i, _, y in rows("train"):
        Path(f"set/train/{NAMES[y]}").mkdir(exist_ok=True)
        Path(f"set/{kind}/{i}.png").rename(f"set/train/{NAMES[y]}/{i}.png")
    Path("set/train.csv").unlink()
    return "set"


def pairs(images, labels):
    return sorted((x.tobytes(), int(y)) for x, y in zip(images, labels, strict=True))


def holds(data, kind):
    return pairs(levels_of(data), data.labels) == pairs(*[*zip(*rows(kind), strict=True)][2:])


@pytest.mark.parametrize(
    "write",
    [
        arrays("x_{}", "y_{}"),
        arrays("{}_images", "{}_labels"),
        arrays("{}X", "{}Y"),
        folders("{kind}/{name}/{i}.png"),
        folders("{Kind}_set/{name}/{i}.png"),
        folders("seg_{kind}/seg_{kind}/{name}/{i}.png"),
        folders("images/{kind}2017/{name}/{i}.png"),
        folders("{name}/{kind}/{i}.png"),
        shards("data/{}-0000{}-of-00002-70d5.parquet"),
        shards("default/{}/000{}.parquet"),
        shards("{}/part-{}.parquet"),
        table_with_a_column,
        a_table_each,
        a_table_within_each,
        a_table_for_the_test_split_alone,
    ],
)
def test_each_layout_gives_each_split(write):
    data = yoao.load_data(path := write(), toys.linear())
    assert holds(data, "test") and f"the {data.split} split" in repr(data)
    learned, judged = for_training(data)
    assert holds(learned, "train") and holds(judged, "test")
    assert apart(learned, judged) == list(range(30))
    assert holds(yoao.load_data(path, split="validation"), "val")
    assert for_training(asked := yoao.load_data(f"{path}:train")) == (asked, None)
    assert holds(asked, "train")


def test_mnists_folder_as_torchvision_leaves_it():
    for name, count in ("train", 6), ("t10k", 2):
        images = struct.pack(">4I", 0x803, count, 8, 8) + noise(count, shape=(8, 8)).tobytes()
        Path(f"{name}-images-idx3-ubyte").write_bytes(images)
        Path(f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2I", 0x801, count) + bytes(count)
        Path(f"{name}-labels-idx1-ubyte").write_bytes(labels)
    data = yoao.load_data(".")
    assert len(data) == 2 and [len(part) for part in for_training(data)] == [6, 2]
    assert Path("t10k-labels-idx1-ubyte") in list(data.files())


@pytest.mark.parametrize("hidden", ["test/{}.png", "test/unknown/{}.png", "test/test/{}.png"])
def test_a_test_split_without_labels_gives_way(hidden):
    for kind, i, x, y in rows():
        save("set/" + (hidden.format(i) if kind == "test" else f"{kind}/{NAMES[y]}/{i}.png"), x)
    assert holds(yoao.load_data("set"), "val")
    assert yoao.load_data("set:test").labels is None


def test_hidden_labels_in_parquet_give_way():
    shards("data/{}-{}.parquet")()
    for file in Path("set/data").glob("test*"):
        parquet.write_table(parquet.read_table(file).set_column(1, "label", [[-1] * 5]), file)
    assert holds(yoao.load_data("set"), "val")


def test_a_class_that_one_split_lacks_keeps_its_place():
    for kind, i, x, y in rows("train", "test"):
        if kind == "train" or y:
            save(f"set/{kind}/{NAMES[y]}/{i}.png", x)
    assert yoao.load_data("set", toys.linear()).labels.unique().tolist() == [1, 2, 3, 4]


def test_one_odd_cell_does_not_merge_a_tables_splits():
    text = (path := Path(table_with_a_column())).read_text()
    path.write_text(text.replace("Test", "test.", 1))
    assert holds(yoao.load_data(path), "test")
    path.write_text(text.replace("Train", "Trian", 1))
    with pytest.raises(yoao.InputError, match="line 2: 'Trian' is no split"):
        yoao.load_data(path)


def test_train_can_be_a_class():
    for name in "bus", "test_tube", "train", "tram", "van":
        save(f"set/{name}/0.png", noise(1)[0])
    assert yoao.load_data("set", toys.linear()).labels.tolist() == [0, 1, 2, 3, 4]


def test_an_unclear_or_missing_split_is_refused():
    for name in "train", "test_day", "test_night":
        save(f"set/{name}/ant/0.png", noise(1)[0])
    with pytest.raises(yoao.InputError, match=r"several sets \(test_day, test_night, train\)"):
        yoao.load_data("set")
    assert yoao.load_data("set:test_night").split == "test_night"
    with pytest.raises(yoao.InputError, match="no split 'val'"):
        yoao.load_data("set:val")
    with pytest.raises(yoao.InputError, match="has no splits"):
        yoao.load_data("set/train", split="train")


def test_the_commands_take_their_splits_and_say_so(command):
    path = folders("{kind}/{name}/{i}.png")()
    status, printed = command(*TRAINING, "--limit", "20", name="train", data=path)
    assert status == 0 and "the train split" in printed and "the test split" in printed
    assert (summary()["training_count"], summary()["count"]) == (18, 10)
    printed = command(data=path, out="attack")[1]
    assert summary("attack")["count"] == 10 and "the test split" in printed
    assert command(*TRAINING, name="universal", data=path, out="one")[0] == 0
    assert (summary("one")["fitted_on"], summary("one")["count"]) == (30, 10)


@pytest.mark.filterwarnings("ignore::yoao.AttackWarning")
def test_python_learns_from_the_training_split_alone():
    data, model = yoao.load_data(arrays("x_{}", "y_{}")()), toys.Recording(toys.linear())
    done = yoao.train(model, data, recipe="standard", eps=0, epochs=1, augment="none")
    assert len(done.evaluation.result.status) == 10
    seen = {(255 * x).round().byte().permute(1, 2, 0).numpy().tobytes() for x in model.seen}
    assert seen >= {x.tobytes() for x in SPLITS["train"]}
    assert yoao.universal(toys.linear(), data, eps=0.02, epochs=1).count == 10
    with pytest.raises(yoao.InputError, match="also in the training data"):
        yoao.universal(toys.linear(), toys.images(9), eps=0.02, test=toys.images(9)[3:])


@pytest.mark.parametrize("name", ["train", "universal"])
@pytest.mark.parametrize("test", ["all.npz", "renamed", "part.npz"])
def test_learning_from_the_test_inputs_is_refused(command, name, test):
    images, labels = SPLITS["train"], np.arange(30) % 5
    np.savez("all.npz", images=images, labels=labels)
    np.savez("part.npz", images=[*SPLITS["test"], *images[[7, 2]]], labels=labels[:12])
    for i in range(30):
        save(f"renamed/{labels[i]}/{99 - i}.bmp", images[i])
    status, printed = command(*TRAINING, "--test", test, name=name, data="all.npz")
    assert status == 2 and "in the training data" in printed and not Path("run").exists()


def test_the_examples_of_a_split_keep_their_labels(command):
    command(data=a_table_each())
    assert command(data="run/images", out="again")[0] == 0
    assert summary("again")["already_wrong"] == summary()["fooled"] > 0
    assert "name its examples" in command(data="run", out="other")[1]


def test_a_stray_copy_is_left_out_of_training(command):
    images, test = noise(60, 1), noise(60, 2)
    test[7], labels = images[3], np.arange(60) % 5
    np.savez("set.npz", x_train=images, y_train=labels, x_test=test, y_test=labels)
    assert 3 not in apart(*for_training(yoao.load_data("set.npz")))
    assert "without 1 that the test data has too" in command(*TRAINING, name="train")[1]


def test_data_of_few_distinct_images_repeats_them_without_a_leak():
    images = noise(6)[np.random.default_rng(0).integers(6, size=150)]
    for name, part in ("a", images[:100]), ("b", images[100:]), ("c", images[20:60]):
        np.savez(name, images=part)
    a, b, c = (yoao.load_data(f"{name}.npz") for name in "abc")
    assert apart(a, b) == list(range(100))
    with pytest.raises(yoao.InputError, match="40 of the 40"):
        apart(a, c)


def test_a_detector_takes_the_split_that_its_annotations_cover():
    truth = [{"boxes": torch.tensor([[1.0, 1, 6, 6]]), "labels": torch.tensor([0])}] * 5
    write_coco("set", toys.images(5), truth, [(1, "cat")])
    content = json.loads(Path("set.json").read_text())
    for record, kind in zip(content["images"], ["train"] * 3 + ["valid"] * 2, strict=True):
        Path("set", kind).mkdir(exist_ok=True)
        Path("set", record["file_name"]).rename(Path("set", kind, record["file_name"]))
    scenes = scenes_of("set", "set.json", None)
    learned, judged = scenes_for_training(scenes, "set.json")
    assert [len(part[1].images) for part in (scenes, learned, judged)] == [2, 3, 2]
    assert len(scenes_of("set", None, None)[0]) == 2
    content["images"], content["annotations"] = content["images"][:3], content["annotations"][:3]
    Path("train.json").write_text(json.dumps(content))
    assert scenes_of("set", "train.json", None)[0].split == "train"
