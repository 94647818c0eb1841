"""Label tables, Parquet, .npy, data sets by name, and photos at their own size."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
import torchvision
from PIL import Image
from pyarrow import parquet
from torchvision.transforms.functional import to_tensor

import toys
import yoao
from runs import rows, summary

X = toys.images(3, grid=True)
PIXELS = (X * 255).round().byte().permute(0, 2, 3, 1).numpy()
CLEAN = "image,label\n001.png,4\nb é.png,0\nc.png,2\n"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set/images").mkdir(parents=True)
    for name, pixels in zip(["001", "b é", "c"], PIXELS, strict=True):
        Image.fromarray(pixels).save(f"set/images/{name}.png")


def table(text, model=None, encoding="utf-8", **options):
    Path("set/labels.csv").write_bytes(text.encode(encoding))
    return yoao.load_data("set/labels.csv", model, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        CLEAN.replace("b é", "b\xa0é"),
        CLEAN.replace("\n", ",,\n\n,,\n"),
        "Test set, May\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.removeprefix("image,label\n"),
        CLEAN.replace(",4", ",4.0"),
        CLEAN.replace(",4", ",4.00E+00").replace(",2", ",2.0e+00"),
        CLEAN.replace("c.png", "image,label\nc.png"),
        CLEAN.replace(".png", "").replace("001", "1"),
        'Id,"True Label",File Name\n7,4,images\\001.png\n8,0,"b e\u0301.png"\n9,2,./images/c.png',
    ],
)
def test_a_table_as_people_save_it(text):
    samples = table(text).read(slice(None))
    assert torch.equal(samples.inputs, X) and samples.labels.tolist() == [4, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "d.png,1\n", "line 5: 'd.png' is no image"),
        (CLEAN + "c,1\n", "lines 4 and 5"),
        (CLEAN.replace(",0", ","), "line 3: there is no label"),
        (CLEAN.replace(",0", ",1.000"), "line 3: the label '1.000'"),
        (CLEAN.replace(",0", ",-1"), "line 3: the label '-1'"),
        (CLEAN.replace(",0", ",0,5"), "line 3: there are more cells"),
        (CLEAN.replace("label", "label,class"), "--label-column"),
        (CLEAN.replace("label", "truth"), "--label-column"),
        ("image,label\n001,0.25\nc,0.5", "line 2: the label '0.25'"),
        ("image,label\n", "no rows"),
        ("image,label\n001,cat\nc,Cat\n", "both 'Cat' and 'cat'"),
    ],
)
def test_an_unclear_table_names_the_cause(text, message):
    with pytest.raises(yoao.InputError, match=message):
        table(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["é", "ÀÉÎ", "½ × 3°", "œuf’s €"])
@pytest.mark.parametrize("header", ["", "file\tlabel\r\n"])
def test_each_encoding_that_excel_saves(encoding, name, header):
    Path("set/images/c.png").rename(f"set/images/{name}.png")
    data = table(f"{header}{name}.png\t3\r\n", encoding=encoding)
    assert data.ids == [f"images/{name}.png"] and data.labels.tolist() == [3]


def test_columns_offsets_and_names():
    text = "pic,truth\n001,5\nc,1\n"
    columns = {"image_column": "pic", "label_column": "truth"}
    assert table(text, label_offset=-1, **columns).labels.tolist() == [4, 0]
    for path, labels in ("set", None), ("set/images", "set/labels.csv"):
        assert yoao.load_data(path, labels=labels, **columns).labels.tolist() == [5, 1]
    model = toys.linear()
    model.class_names = ["cat", "dog", "sea lion", "owl", "ant"]
    assert table("image,label\n001,Sea_Lion\nc,ant", model).labels.tolist() == [2, 4]
    with pytest.raises(yoao.InputError, match="'yak'"):
        table("image,label\n001,yak\nc,ant", model)


def test_labels_that_count_from_one_are_recognised():
    model, x = toys.linear(classes=30), toys.images(60)
    y = toys.classes(model, x)
    with pytest.warns(yoao.AttackWarning, match="off by one, so add -1"):
        yoao.attack(model, x[y < 29], y[y < 29] + 1)


def test_a_tables_paths_cannot_lead_the_output_astray(command):
    Path("tables").mkdir()
    Path("tables/t.csv").write_text(
        f"path,label\n../set/images/c.png,{int(toys.classes(toys.network(), X)[2])}"
    )
    assert command(data="tables/t.csv")[0] == 0
    assert rows()[0]["image"] == "images/set/images/c.png"


@pytest.mark.parametrize("name", [":.png", ":..:/:..:/a.png"])
def test_no_name_leads_an_example_astray(command, name):
    (file := Path("odd", name)).parent.mkdir(parents=True)
    Path("set/images/c.png").rename(file)
    assert command("--labels", "none", data="odd")[0] == 0
    assert Path("run", rows()[0]["image"]).resolve().parent == Path("run/images").resolve()


def test_a_runs_own_images_keep_their_labels(command):
    command(data="set/images")
    command(data="run/images", out="again")
    assert summary("again")["already_wrong"] == summary("again")["count"] == 3


@pytest.mark.parametrize(
    "images", [PIXELS, X.numpy(), X.numpy().astype(">f8"), X.numpy().astype("g")]
)
def test_npy(images):
    np.save("x.npy", images)
    np.save("y.npy", [3, 1, 2])
    samples = yoao.load_data("x.npy", labels="y.npy", label_offset=-1).read(slice(None))
    assert torch.equal(samples.inputs, X) and samples.labels.tolist() == [2, 0, 1]


def write_parquet(path, pixels, labels, names):
    def encoded(array):
        Image.fromarray(array).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    columns = {"img": [encoded(array) for array in pixels], "label": labels}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content = pyarrow.table(columns, metadata={"huggingface": json.dumps(features)})
    parquet.write_table(content, path, row_group_size=1)


def test_parquet_as_the_hub_stores_it():
    names = ["ant", "dog"]
    write_parquet("hub/data/test-00000-of-00002.parquet", PIXELS[:2], [1, 0], names)
    write_parquet("hub/data/test-00001-of-00002.parquet", PIXELS[2:], [1], names)
    write_parquet("hub/data/train-00000-of-00001.parquet", PIXELS, [-1] * 3, names)
    data = yoao.load_data("hub", toys.linear(classes=2))
    assert torch.equal(data.read(slice(None)).inputs, X)
    assert data.labels.tolist() == [1, 0, 1] and data.class_names == names
    assert yoao.load_data("hub/data/train-00000-of-00001.parquet").labels is None
    model = toys.linear()
    with pytest.raises(yoao.InputError, match="2 class labels, but the model has 5"):
        yoao.load_data("hub", model)
    model.class_names = ["cat", "dog", "sea lion", "owl", "ant"]
    assert yoao.load_data("hub", model).labels.tolist() == [1, 4, 1]


def test_several_labels_a_row_are_refused():
    write_parquet("tags.parquet", PIXELS, [[0], [0, 1], []], ["ant", "dog"])
    with pytest.raises(yoao.InputError, match="multi-label"):
        yoao.load_data("tags.parquet")


def test_a_data_set_by_name_comes_from_torchvision(monkeypatch, tmp_path):
    class Served:
        def __init__(self, root, train, download):
            if train:
                raise OSError("unreachable")
            self.data, self.targets = PIXELS, [3, 8, 8]

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", Served)
    data = yoao.load_data("CIFAR10")
    assert torch.equal(data[0][0], X[0]) and data.class_names[data[0][1]] == "cat"
    with pytest.raises(yoao.InputError, match="could not be downloaded"):
        yoao.load_data("cifar10:train")


@pytest.mark.parametrize(
    "item",
    [
        lambda pixels, label: (Image.fromarray(pixels), label),
        lambda pixels, label: {"image": Image.fromarray(pixels), "label": label, "id": "a"},
        lambda pixels, label: {"pixel_values": to_tensor(pixels), "labels": label},
    ],
)
def test_data_sets_of_pictures_and_dictionaries(item):
    class Items:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return item(PIXELS[index], labels[index])

    labels = toys.classes(toys.linear(), X).tolist()
    expected = yoao.attack(toys.linear(), X, labels)
    assert torch.equal(yoao.attack(toys.linear(), Items()).adversarial, expected.adversarial)


def test_an_image_past_the_limit_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    Path("huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(yoao.InputError, match="20000 x 20000 is over the limit"):
        yoao.load_data("huge.ppm")


@pytest.mark.parametrize("method", ["once", "tight", "pgd"])
def test_full_size_files_fool_the_real_loader(command, method):
    from PIL import ImageOps

    sizes = [(31, 20), (17, 40), (8, 8)]
    for file, size in zip(sorted(Path("set/images").iterdir()), sizes, strict=True):
        Image.open(file).resize(size).save(file)
    Path("set/images/damaged.png").write_text("no image")
    assert command("--full-size", "--size", "8", "--method", method, data="set/images")[0] == 0
    *photos, damaged = rows()
    assert damaged["status"] == "invalid"
    for row, size in zip(photos, sizes, strict=True):
        saved = Image.open(Path("run", row["image"]))
        predicted = toys.classes(toys.network(), to_tensor(ImageOps.fit(saved, (8, 8)))[None])
        assert saved.size == size and predicted == int(row["predicted"]) != int(row["label"])


@pytest.mark.real
def test_the_nips_2017_table():
    model = yoao.load_model("timm:resnet18.tv_in1k")
    data = yoao.load_data(Path(os.environ["YOAO_DATA"], "nips2017"), model, label_offset=-1)
    samples = data.read(slice(None))
    assert (toys.classes(model, samples.inputs) == samples.labels).sum() >= 22


@pytest.mark.real
def test_every_format_loads_as_a_viewer_shows_it():
    root = Path(os.environ["YOAO_DATA"], "formats")

    def seen(name):
        return yoao.load_data(root / name, toys.network(), size=32)[0]

    for folder, count in {"pngsuite": 161, "exif": 10, "pillow": 18}.items():
        images = yoao.load_data(root / folder, toys.network(), size=32).read(slice(None)).inputs
        assert len(images) == count and images.isfinite().all()
    twins = [(f"exif/Portrait_{turn}.jpg", "exif/Portrait_1.jpg") for turn in range(2, 9)]
    twins += [(f"pillow/hopper.{kind}", "pillow/hopper.png") for kind in ("gif", "jpg", "webp")]
    twins += [
        ("pillow/pil_sample_cmyk.jpg", "pillow/pil_sample_rgb.jpg"),
        ("pngsuite/basi0g16.png", "basn0g16.png"),
        ("pngsuite/tbwn0g16.png", "tbrn2c08.png"),
    ]
    for name, twin in twins:
        twin = twin if "/" in twin else f"pngsuite/{twin}"
        assert (seen(name) - seen(twin)).abs().mean() < 0.08, name
