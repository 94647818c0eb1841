"""That a part of the data is never taken for the whole, and no labels are missed or misplaced."""

import os
from collections import Counter
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

import toys
import yoao
from files import noise, save
from runs import rows, summary

PIXEL = noise(1)[0]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kept(labels, limit):
    np.savez("set.npz", images=np.zeros((len(labels), 1, 2, 2), np.uint8), labels=labels)
    data = yoao.load_data("set.npz", limit=limit)
    places = [int(name) for name in data.ids]
    assert data.labels.tolist() == np.array(labels)[places].tolist() and len({*places}) == limit
    return places


def shuffled(labels, seed=0):
    return np.random.default_rng(seed).permutation(labels).tolist()


@pytest.mark.parametrize(
    "labels",
    [
        [0] * 60 + [1] * 30 + [2] * 10,
        [2] * 40 + [0] * 40 + [1] * 20,
        ([0] * 30 + [1] * 20) * 4,
        shuffled([0, 1] * 100) + shuffled([2, 3] * 150),
        list(range(100)),
    ],
)
def test_a_limit_gives_each_class_of_sorted_data_its_share(labels):
    places = kept(labels, 20)
    counts = Counter(labels[place] for place in places)
    assert all(abs(counts[k] - 20 * n / len(labels)) < 1 for k, n in Counter(labels).items())
    assert max(places) > len(labels) / 2
    torch.manual_seed(1), np.random.seed(1)
    assert kept(labels, 20) == places


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("limit", [1, 30, 1000])
def test_a_limit_takes_the_first_of_mixed_data(classes, limit):
    for seed in range(5):
        assert kept(shuffled(np.arange(5000) % classes, seed), limit) == list(range(limit))
    assert kept(np.arange(5000) % 10, limit) == list(range(limit))


@pytest.mark.real
@pytest.mark.parametrize("path", ["cifar10/test.npz", "mnist", "mnist:train"])
def test_a_limit_takes_the_first_of_the_published_sets(path):
    for limit in 10, 100, 500, 1000, 5000:
        data = yoao.load_data(Path(os.environ["YOAO_DATA"], path), limit=limit)
        assert data.ids == [str(row) for row in range(limit)]


@pytest.mark.parametrize("name", ["{}/{}.png", "{}.{}.png"])
def test_a_limit_samples_files_that_their_names_sort(command, name):
    for i in range(30):
        save("photos/" + name.format("abcde"[i % 5], i), PIXEL)
    assert "a sample of 10 from 30" in command("--limit", "10", data="photos")[1]
    assert Counter(row["id"][0] for row in rows()) == dict.fromkeys("abcde", 2)


def test_a_folder_that_cannot_be_listed_is_refused(monkeypatch):
    for name in "0", "1", "1/more", "lost+found":
        save(f"set/{name}/a.png", PIXEL)
    scan, closed = os.scandir, {"lost+found"}

    def guarded(path):  # Permissions would not stop the superuser.
        if Path(path).name in closed:
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert len(yoao.load_data("set")) == 3
    closed.add("more")
    with pytest.raises(yoao.InputError, match=r"more cannot be listed \(Permission denied\)"):
        yoao.load_data("set")


def test_a_link_to_a_missing_class_folder_is_refused():
    save("set/0/a.png", PIXEL)
    Path("set/1").symlink_to("unmounted")
    with pytest.raises(yoao.InputError, match="1 cannot be listed"):
        yoao.load_data("set")


class Brightness(torch.nn.Module):
    """Gives the class `order[k]` to an image of the level 20 k, less `offset`."""

    def __init__(self, order, offset=0):
        super().__init__()
        self.centres = 20 * torch.tensor(order).argsort() / 255 - offset

    def forward(self, images):
        return -100 * (images.mean((1, 2, 3))[:, None] - self.centres).abs()


def numbered(folder, numbers, each=2):
    for k, number in enumerate(numbers):
        for i in range(each):
            save(f"{folder}/{number}/{i}.png", np.full((8, 8, 3), 20 * k + 1 + i, np.uint8))
    return [ImageFolder(folder).class_to_idx[str(number)] for number in numbers]


@pytest.mark.parametrize(
    ("numbers", "offset"), [(range(12), 0), (range(1, 13), 0), (range(1, 13), -1), (range(1, 4), 0)]
)
def test_numbered_folders_follow_a_model_trained_by_image_folder(numbers, offset):
    model = Brightness(numbered("set", numbers))
    data = yoao.load_data("set", model, label_offset=offset)
    assert data.labels.tolist() == ImageFolder("set").targets
    assert "in the model's order" in repr(data)


def test_numbered_folders_keep_their_numbers_under_any_other_model():
    numbered("set", range(12))
    for model in Brightness(range(12)), *(toys.linear(12, seed=seed) for seed in range(8)):
        data = yoao.load_data("set", model)
        assert data.labels.tolist() == [int(name.split("/")[0]) for name in data.ids]


@pytest.mark.filterwarnings("ignore:.*zero or non-finite gradient")
def test_the_models_order_is_found_with_its_normalisation_and_holds_for_every_split(command):
    order = numbered("set/test", range(12))
    numbered("set/train", range(12), each=1)
    data = yoao.load_data("set", Brightness(order))
    assert data.divided()[0].labels.tolist() == ImageFolder("set/train").targets
    result = yoao.attack(Brightness(order, 0.5), yoao.load_data("set"), normalize=(0.5, 1))
    assert "already_wrong" not in result.status
    Path("net.py").write_text(
        f"from test_folders import Brightness\nbuild = lambda: Brightness({order}, 0.5)"
    )
    printed = command("--normalize", "0.5:1", model="net.py:build", data="set")[1]
    assert summary()["clean_accuracy"] == 1 and "0, 1, 10, 11, 2" in " ".join(printed.split())


def loose(**tables):
    for name in "ab", "cd", "ef":
        save(f"set/{name}.png", PIXEL)
    for name, text in tables.items():
        Path("set", name.replace("_", ".")).write_text(text)


TABLE = "file,label\nab.png,2\ncd.png,0\nef.png,1\n"


@pytest.mark.parametrize(
    "tables",
    [
        {"labels_csv": TABLE},
        {"May_tsv": TABLE.replace(",", "\t")},
        {"gt_txt": "ab.png 2\ncd.png 0\nef.png 1"},
        {"a_csv": TABLE, "submission_csv": TABLE, "log_csv": "epoch,loss\n1,2", "README_txt": "ab"},
    ],
)
def test_a_table_beside_loose_images_is_read(tables):
    loose(**tables)
    data, name = yoao.load_data("set"), next(iter(tables)).replace("_", ".")
    assert data.labels.tolist() == [2, 0, 1] and name in repr(data)
    assert Path("set", name) in list(data.files())


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"labels_csv": TABLE, "old_csv": TABLE}, r"several tables.*labels.csv, old.csv"),
        ({"May_csv": "pic,kind\nab,2\ncd,0\nef,1"}, "--label-column"),
        ({"labels_csv": TABLE + "gh.png,1"}, "line 5"),
        ({"gt_txt": TABLE.replace(",2", ",")}, "line 2"),
        ({"labels_xlsx": "PK"}, "save it as CSV"),
    ],
)
def test_an_unclear_table_beside_loose_images_is_refused(tables, message):
    loose(**tables)
    with pytest.raises(yoao.InputError, match=message):
        yoao.load_data("set")
    assert yoao.load_data("set", labels="none").labels is None


def test_other_files_beside_loose_images_are_no_labels():
    loose(log_csv="epoch,loss\n1,2", labels_txt="ant\nbee\ncat", ab_txt="0 .5 .5 .1 .1")
    assert yoao.load_data("set").labels is None


@pytest.mark.parametrize(("listed", "expected"), [("1,0,1", [1, 0, 1]), ("7,7,8", [0, 0, 1])])
def test_folders_are_classes_unless_the_table_beside_them_mixes_them(listed, expected):
    names = "part1/a.png", "part1/b.png", "part2/c.png"
    for name in names:
        save(f"set/{name}", PIXEL)
    lines = map(",".join, zip(names, listed.split(","), strict=True))
    Path("set/labels.csv").write_text("\n".join(lines))
    assert yoao.load_data("set", toys.linear(classes=2)).labels.tolist() == expected


@pytest.mark.parametrize(
    "start", ["C:\\Users\\me\\set\\", "/home/me/data/", "../old/", "https://example.org/", "set/"]
)
def test_paths_from_another_machine(start):
    for name in "cat/1.png", "dog/1.png":
        save(f"set/{name}", PIXEL)
    Path("set/t.csv").write_text(f"path,label\n{start}dog/1.png,1\n{start}cat/1.png,0")
    assert yoao.load_data("set/t.csv").ids == ["dog/1.png", "cat/1.png"]
    Path("set/cat/1.png").rename("set/cat/2.png")
    Path("set/t.csv").write_text(f"path,label\n{start}cat/1.png,0")
    with pytest.raises(yoao.InputError, match="is no image"):
        yoao.load_data("set/t.csv")


@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_in_either_form(stored, typed):
    save(normalize(stored, "été/café.png"), PIXEL)
    Path("t.csv").write_text(normalize(typed, "file,label\ncafé.png,3"), encoding="utf-8")
    assert yoao.load_data(normalize(typed, "été"), labels="t.csv").labels.tolist() == [3]


@pytest.mark.parametrize("out", ["set/adv", "set/runs/a", "set/b"])
def test_a_run_below_the_data_is_neither_images_nor_a_class(command, out):
    for name, pixels in zip("abcde", noise(5), strict=True):
        save(f"set/{name}/0.png", pixels)
    Path("set/begun").mkdir(), Path("set/begun/.lock").touch()
    assert command(data="set", out=out)[0] == 0 and summary(out)["fooled"]
    assert yoao.load_data("set", toys.linear()).ids == [f"{name}/0.png" for name in "abcde"]
    assert len(yoao.load_data(f"{out}/images")) == summary(out)["fooled"]
