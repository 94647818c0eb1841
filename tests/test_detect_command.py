"""`yoao detect`, `yoao train --annotations`, and COCO files."""

import csv
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms.functional import to_tensor

import detectors
import yoao
from detectors import CORNERS, Quarters, scene, seen, write_coco
from runs import results, rows, summary
from yoao.data.coco import labels_of_categories
from yoao.store.run_folder import RunFolder

CATEGORIES = [(3, "Red"), (17, "green"), (90, "blue")]
OBJECTS = [{0: 0, 1: 1}, {}, {2: 2, 3: 0}, {1: 0}]
SIZES = [(8, 12), (10, 10), (16, 6), (20, 20)]


@pytest.fixture
def detect(command):
    images = [scene(own, *size) for own, size in zip(OBJECTS, SIZES, strict=True)]
    # The last image's object is annotated in the wrong place, and the third has a crowd.
    truth = [
        {
            "boxes": CORNERS[list(own)] * torch.tensor([w, h] * 2),
            "labels": torch.tensor([*own.values()]),
        }
        for own, (h, w) in zip([*OBJECTS[:3], {2: 0}], SIZES, strict=True)
    ]
    truth[2]["crowds"] = [1]
    write_coco("set", images, truth, CATEGORIES)

    def run(*extra, **places):
        usual = {"model": detectors.SPEC, "data": "set", "name": "detect"}
        return command("--annotations", "set.json", *extra, **usual | places)

    return run


def usual_map(folder):
    """From the saved files, by pycocotools' usual calls."""
    found = []
    for number, row in enumerate(rows(folder)):
        image = to_tensor(
            Image.open(f"{folder}/{row['image']}" if row["image"] else f"set/{row['id']}")
        )
        one = {key: values.tolist() for key, values in Quarters()([image])[0].items()}
        for (a, b, c, d), label, score in zip(
            one["boxes"], one["labels"], one["scores"], strict=True
        ):
            entry = {"bbox": [a, b, c - a, d - b], "category_id": CATEGORIES[label][0]}
            found.append(entry | {"image_id": 7 * number, "score": score})
    judge = COCOeval(truth := COCO("set.json"), truth.loadRes(found), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    return judge.stats[0]


def test_the_figures_are_those_of_the_saved_files(detect):
    status, printed = detect(
        "--goal", "vanish", "--classes", "green,blue", "--eps", "0.3", "--steps", "1"
    )
    assert status == 0 and "mAP" in printed
    assert [row["status"] for row in rows()] == ["fooled", "no_objects", "fooled", "no_objects"]
    assert seen(Quarters(), to_tensor(Image.open("run/images/2.png"))) == {(3, 0)}
    figures = summary()
    assert 0 < figures["map_attacked"] == pytest.approx(usual_map("run"))
    assert figures["map_attacked"] < figures["map_clean"] < 1 and figures["no_objects"] == 2
    assert [
        figures[key] for key in ("objects", "objects_left", "clean_detections", "detections")
    ] == [2, 0, 5, 3]
    with Path("run/detections.csv").open() as file:
        assert [r["label_name"] for r in csv.DictReader(file) if r["id"] == "0.png"] == [
            "red",
            "green",
            "red",
        ]
    done = yoao.detect(
        Quarters(), "set", "set.json", goal="vanish", classes=[1, 2], eps=0.3, steps=1
    )
    assert (done.map_clean, done.map_attacked) == (figures["map_clean"], figures["map_attacked"])


def test_a_failure_is_saved_and_counted_too(detect, command):
    assert detect("--eps", "20/255", "--goal", "vanish")[0] == 0
    assert rows()[0]["status"] == "not_fooled" and rows()[0]["objects_left"] == "1"
    assert summary()["map_attacked"] == pytest.approx(usual_map("run"))
    page = Path("run/report.html").read_text()
    assert page.count('class="box"') == 5 + 4 and "goal not reached" in page
    Path("run/report.html").unlink()
    assert command("run", name="report")[0] == 0 and Path("run/report.html").read_text() == page


def test_class_names_stay_text(detect):
    Path("odd.py").write_text(
        "import detectors\ndef model():\n    model = detectors.Quarters()\n"
        "    model.class_names = '=<i>', 'green', 'blue'\n    return model"
    )
    assert detect(model="odd.py:model")[0] == 0
    assert "=<i>" not in Path("run/report.html").read_text()
    assert (
        ",=<i>" not in Path("run/detections.csv").read_text() + Path("run/results.csv").read_text()
    )


def test_each_image_has_its_own_mask(detect):
    Path("masks").mkdir()
    for number, (height, width) in enumerate(SIZES):
        Image.new("L", (width, height), 255 * (number > 0)).save(f"masks/{number}.jpg")
    assert detect("--mask", "masks")[0] == 0
    assert [row["status"] for row in rows()] == ["not_fooled", "no_objects", "fooled", "fooled"]
    Image.new("L", (12, 8), 255).save("masks/0.jpg")
    assert "mask is not the same" in detect("--mask", "masks")[1]


def test_a_stopped_run_and_two_workers_give_the_same_files(detect, monkeypatch):
    options, save = ["--method", "pgd", "--eps", "0.1"], RunFolder.store_piece

    def until_full(folder, name, content):
        if name >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(folder, name, content)

    assert detect(*options, out="whole")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "store_piece", until_full)
        assert detect(*options)[0] == 2
    written = Path("run/images/0.png").stat().st_mtime_ns
    assert "goal was untargeted" in detect(*options, "--goal", "vanish")[1]
    assert detect(*options)[0] == 0 and Path("run/images/0.png").stat().st_mtime_ns == written
    arguments = (
        "--model",
        detectors.SPEC,
        "--data",
        "set",
        "--annotations",
        "set.json",
        "--workers",
        "2",
    )
    subprocess.run(
        [sys.executable, "-m", "yoao", "detect", *arguments, *options, "--out", "two"], check=True
    )
    for folder in "run", "two":
        assert results(folder) == results("whole")
        assert summary(folder)["map_attacked"] == summary("whole")["map_attacked"]
        assert (
            Path(folder, "detections.csv").read_bytes() == Path("whole/detections.csv").read_bytes()
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"file_name": "', '"file_name": "val\\\\').encode(),
        lambda text: text.replace(".png", ".jpg").encode(),
        lambda text: text.replace('"iscrowd": 0', '"other": 0').encode(),
        lambda text: text.replace('"image_id": 14', '"image_id": "14"').encode(),
    ],
)
def test_a_file_as_tools_write_it_gives_the_same_result(detect, change):
    clean = yoao.detect(Quarters(), "set", "set.json").map_clean
    Path("other.json").write_bytes(change(Path("set.json").read_text()))
    assert yoao.detect(Quarters(), "set", "other.json").map_clean == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"categories"', '"classes"', "not a file of COCO annotations"),
        ('"3.png"', '"9.png"', "no single entry of its own for 3.png"),
        ('"height": 16', '"height": 32', "was annotated at 32 x 6"),
        ('"category_id": 90', '"category_id": 91', "no category has the id 91"),
        ('"image_id": 14', '"image_id": 15', "no image has the id 15"),
        ("6.0, 4.0]", "-6.0, 4.0]", "not left, top, width and height"),
    ],
)
def test_a_file_that_does_not_fit_is_named(detect, old, new, message):
    Path("set.json").write_text(Path("set.json").read_text().replace(old, new))
    status, printed = detect()
    assert status == 2 and message in printed and not Path("run/summary.json").exists()


@pytest.mark.parametrize(
    ("ids", "names", "classes", "expected"),
    [
        ([1, 3, 7], ["c", "a", "b"], range(3), [1, 2, 0]),
        ([1, 3, 7], ["a", "b", "sea"], range(3), [0, 1, 2]),
        ([1, 3, 7], ["x", "y", "z"], range(3), None),
        ([1, 3, 7], ["b", "a", "sea"], range(3), None),
        ([1, 3, 7], None, range(8), [1, 3, 7]),
        ([1, 3, 7], None, None, [1, 3, 7]),
        ([1, 3, 7], None, range(3), [0, 1, 2]),
        ([1, 3, 7], None, range(1, 4), [1, 2, 3]),
        ([1, 2, 3], None, range(3), [0, 1, 2]),
        ([1, 2, 3], None, range(4), [1, 2, 3]),
        ([0, 1, 2], None, range(1, 4), [1, 2, 3]),
        ([0, 1, 2], None, range(4), None),
        ([1, 3, 7], None, range(6), None),
    ],
)
def test_categories_find_their_classes_or_say_that_they_cannot(ids, names, classes, expected):
    arguments = dict(zip(ids, "abc", strict=True)), set(ids), names, classes
    if expected is None:
        with pytest.raises(yoao.InputError, match="class_names"):
            labels_of_categories(*arguments)
    else:
        assert labels_of_categories(*arguments) == dict(zip(ids, expected, strict=True))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_trained_weights_load_and_give_the_runs_figures(detect, command, workers):
    spec = f"{detectors.__file__}:faster_rcnn"
    images = torch.rand(8, 3, 40, 40, generator=torch.Generator().manual_seed(0))
    truth = [{"boxes": torch.tensor([[4.0, 4, 24, 24]]), "labels": torch.tensor([1])}] * 8
    write_coco("more", images, truth, CATEGORIES)
    write_coco("seen", images.flip(3), truth, CATEGORIES)
    data = "--model", spec, "--data", "seen", "--annotations", "seen.json", "--eps", "2/255"
    test = "--test", "more", "--test-annotations", "more.json", "--workers", str(workers)
    subprocess.run(
        [sys.executable, "-m", "yoao", "train", *data, *test, "--epochs", "2", "--out", "run"],
        check=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    again = yoao.detect(
        yoao.load_model(spec, "run/model.safetensors"), "more", "more.json", eps="2/255"
    )
    assert summary()["map_clean"] == pytest.approx(again.map_clean)
    assert "mAP" in Path("run/report.html").read_text()
    assert json.loads(Path("run/evaluation/run.json").read_text())["command"] == "detect"
    assert "use yoao detect" in command(model=spec, data="more", out="other")[1]
    Path("more.json").write_text(Path("more.json").read_text().replace("20.0", "10.0"))
    status, printed = command(*data, *test[:4], "--epochs", "2", name="train")
    assert status == 2 and "(the test annotation file is not the same)" in printed
