"""COCO files are checked before they are believed."""

import json
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import yoao
from files import save
from yoao.data.coco import Annotation
from yoao.data.scenes import scenes_of

BOX = 20, 4, 16, 10  # left, top, width and height, in an image of 40 x 24


@pytest.fixture
def coco(tmp_path, monkeypatch):
    """Six black images, each with a white box."""
    monkeypatch.chdir(tmp_path)
    for i in range(6):
        save(f"photos/{i}.png", picture())
    return {
        "images": [{"id": i, "file_name": f"{i}.png", "width": 40, "height": 24} for i in range(6)],
        "annotations": [{"image_id": i, "category_id": i // 2, "bbox": BOX} for i in range(6)],
        "categories": [{"id": k, "name": name} for k, name in enumerate("abc")],
    }


def picture():
    pixels = np.zeros((24, 40, 3), np.uint8)
    pixels[4:14, 20:36] = 255
    return pixels


def read(coco, limit=None):
    Path("coco.json").write_text(json.dumps(coco))
    return scenes_of("photos", "coco.json", None, limit)


def boxes_fit(data, annotations):
    for row, annotation in enumerate(annotations.images):
        left, top, right, bottom = annotation.objects.boxes[0].int().tolist()
        if not data[row][:, top:bottom, left:right].sum() == data[row].sum() == 3 * 16 * 10:
            return False
    return True


def turn(coco, i, orientation, upright):
    """Tags an image, and annotates it as it is stored or as it is shown."""
    (exif := Image.Exif())[0x0112] = orientation
    save(f"photos/{i}.png", picture(), exif=exif)
    if upright:
        shown = ImageOps.exif_transpose(Image.open(f"photos/{i}.png"))
        left, top, right, bottom = shown.getbbox()
        coco["images"][i] |= {"width": shown.width, "height": shown.height}
        coco["annotations"][i]["bbox"] = left, top, right - left, bottom - top


@pytest.mark.parametrize(
    ("bbox", "message"),
    [
        ((20, 4, 36, 14), "two corners"),
        ((32, 9, 16, 10), "a centre and a size"),
        ((0.5, 0.2, 0.4, 0.4), "shares of the image"),
        ((200, 40, 160, 100), "6 of 6 boxes outside"),
    ],
)
def test_boxes_in_another_format_are_refused(coco, bbox, message):
    for entry in coco["annotations"]:
        entry["bbox"] = bbox
    with pytest.raises(yoao.InputError, match=message):
        read(coco)


def test_boxes_may_pass_the_edge(coco):
    coco["annotations"][0]["bbox"] = 30, -3, 25, 20
    assert read(coco)[1].images[0].objects.boxes.tolist() == [[30, -3, 55, 17]]


@pytest.mark.parametrize(
    ("part", "added", "message"),
    [
        ("images", {"id": "2", "file_name": "other.png"}, "several images the id 2"),
        ("categories", {"id": 1, "name": "d"}, "several categories the id 1"),
        ("annotations", {"image_id": 0, "category_id": 0, "bbox": BOX}, "repeats 1 of its 7"),
        ("images", {"id": 9, "file_name": None}, "not a file of COCO annotations"),
    ],
)
def test_a_badly_merged_file_is_refused(coco, part, added, message):
    coco[part].append(added)
    with pytest.raises(yoao.InputError, match=message):
        read(coco)


@pytest.mark.parametrize("orientation", [2, 3, 4])
@pytest.mark.parametrize("upright", [False, True])
def test_boxes_stay_on_a_picture_that_exif_turns(coco, orientation, upright):
    turn(coco, 0, orientation, upright)
    with pytest.raises(yoao.InputError, match=r"0.png is turned by its EXIF tag"):
        read(coco)
    turn(coco, 1, 6, upright)  # whose size shows how the file was made
    assert boxes_fit(*read(coco))


def test_a_file_that_turns_only_some_images_is_refused(coco):
    turn(coco, 0, 6, upright=True)
    turn(coco, 1, 8, upright=False)
    with pytest.raises(yoao.InputError, match=r"1.png is 40 x 24, but was annotated at 24 x 40"):
        read(coco)


def test_names_from_another_machine(coco):
    for i, record in enumerate(coco["images"]):
        folder = normalize("NFD", "éf"[i % 2])
        Path("photos", folder).mkdir(exist_ok=True)
        Path(f"photos/{i}.png").rename(f"photos/{folder}/{i // 2}.png")
        record["file_name"] = f"D:\\data\\{'éf'[i % 2]}\\{i // 2}.jpg"
    assert [int(image.objects.labels) for image in read(coco)[1].images] == [0, 1, 2] * 2


def test_a_limit_samples_scenes_that_are_sorted_by_their_objects(coco):
    data, annotations = read(coco, limit=3)
    assert [int(image.objects.labels) for image in annotations.images] == [0, 1, 2]
    assert [int(name[0]) // 2 for name in data.ids] == [0, 1, 2]
    assert Path("coco.json") in list(data.files())


@pytest.mark.parametrize("box", [[0.1, 0.1, 0.6, 0.7], [100.0, 60, 180, 140]])
def test_boxes_from_python_must_be_in_the_images_pixels(box):
    annotation = Annotation.of({"boxes": torch.tensor([box]), "labels": torch.tensor([0])})
    with pytest.raises(yoao.InputError, match="in pixels of the image"):
        annotation.check_size("0", (3, 24, 40))
