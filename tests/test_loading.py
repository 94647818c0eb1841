import gzip
import struct

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import toys
import yoao

PIXELS = (toys.images(12, grid=True) * 255).round().byte().permute(0, 2, 3, 1).numpy()


def write_folders(root, names):
    for index, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[index]).save(root / name / f"{index:02}.png")


def labels_by_folder(data):
    return {
        name.split("/")[0]: int(label) for name, label in zip(data.ids, data.labels, strict=True)
    }


def test_numbered_folders_are_not_sorted_as_text(tmp_path):
    write_folders(tmp_path, map(str, range(12)))
    assert labels_by_folder(yoao.load_data(tmp_path)) == {str(n): n for n in range(12)}


def test_wordnet_ids_get_their_imagenet_index(tmp_path):
    write_folders(tmp_path, ["n01440764", "n15075141"])
    found = labels_by_folder(yoao.load_data(tmp_path, toys.linear(classes=1000)))
    assert found == {"n01440764": 0, "n15075141": 999}
    assert yoao.load_data(tmp_path, toys.linear(classes=2)).labels.tolist() == [0, 1]


def test_named_folders_follow_the_models_names(tmp_path):
    write_folders(tmp_path, ["Sea_Lion", "ant"])
    model = toys.linear()
    with pytest.raises(yoao.InputError, match=r"2 class folders.* 5 classes"):
        yoao.load_data(tmp_path, model)
    model.class_names = ["cat", "dog", "sea lion", "owl", "ant"]
    assert labels_by_folder(yoao.load_data(tmp_path, model)) == {"Sea_Lion": 2, "ant": 4}
    write_folders(tmp_path, ["yak"])
    with pytest.raises(yoao.InputError, match="'yak'"):
        yoao.load_data(tmp_path, model)


def test_a_limit_does_not_renumber_the_classes(tmp_path):
    write_folders(tmp_path, "abcde")
    data = yoao.load_data(tmp_path, toys.linear(), limit=2)
    assert data.class_names == list("abcde")
    assert [data.class_names[label] for label in data.labels] == [name[0] for name in data.ids]


def test_stray_files_are_ignored_and_a_damaged_image_is_named(tmp_path):
    write_folders(tmp_path, ["."] * 3)
    for name in ".DS_Store", "README.md", "._00.png", "0-broken.jpg":
        (tmp_path / name).write_text("not an image")
    with pytest.warns(yoao.AttackWarning) as notes:
        result = yoao.attack(toys.linear(), yoao.load_data(tmp_path))
    assert result.status == ["invalid", "fooled", "fooled", "fooled"]
    assert "0-broken.jpg" in str(notes[-1].message)


def test_images_of_different_sizes_need_a_size(tmp_path):
    write_folders(tmp_path, ["."])
    Image.new("L", (20, 30)).save(tmp_path / "tall.png")
    with pytest.raises(yoao.InputError, match=r"tall.png is 30 x 20.*--size"):
        yoao.attack(toys.linear(), yoao.load_data(tmp_path))
    data = yoao.load_data(tmp_path, size=8)
    assert data[1].shape == (3, 8, 8) and torch.equal(data[0], toys.images(1, grid=True)[0])


def test_depth_transparency_and_rotation_are_read_as_a_viewer_shows_them(tmp_path):
    Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6, 2)).save(tmp_path / "turned.jpg", exif=exif)
    assert (yoao.load_data(tmp_path / "deep.png")[0] == 100 / 255).all()
    assert (yoao.load_data(tmp_path / "clear.png")[0] == 1).all()
    assert yoao.load_data(tmp_path / "turned.jpg").shape == (3, 6, 2)


@pytest.mark.parametrize(
    "images", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, PIXELS.astype(np.int64)]
)
def test_npz_in_any_layout(tmp_path, images):
    np.savez(tmp_path / "set.npz", images=images, labels=np.arange(12)[:, None])
    samples = yoao.load_data(tmp_path / "set.npz").read(slice(None))
    torch.testing.assert_close(samples.inputs, toys.images(12, grid=True))
    assert samples.labels.tolist() == list(range(12))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS, "targets": np.arange(12)}, "holds images, targets"),
        ({"images": PIXELS, "labels": np.arange(5)}, "one label for each"),
        ({"images": PIXELS.reshape(-1)}, r"shape \(2304,\)"),
        ({"images": np.array([object()])}, "cannot be read"),
    ],
)
def test_unusable_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(yoao.InputError, match=message):
        yoao.load_data(tmp_path / "set.npz")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_idx_files(tmp_path, suffix):
    pack = gzip.compress if suffix else bytes
    images = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    images.write_bytes(pack(struct.pack(">4I", 0x803, 12, 8, 8) + PIXELS[..., 0].tobytes()))
    labels = tmp_path / f"t10k-labels-idx1-ubyte{suffix}"
    labels.write_bytes(pack(struct.pack(">2I", 0x801, 12) + bytes(range(12))))
    for path in images, tmp_path:
        image, label = yoao.load_data(path)[5]
        assert label == 5 and torch.equal(image, toys.images(12, grid=True)[5, :1])
    images.write_bytes(images.read_bytes()[:-20])
    with pytest.raises(yoao.InputError, match="cannot be read"):
        yoao.load_data(images)


def test_a_timm_model_comes_with_its_preprocessing(tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name))
    monkeypatch.setattr("huggingface_hub.file_exists", lambda *arguments: True)
    model = yoao.load_model("timm:resnet18.tv_in1k")
    photo = Image.fromarray(PIXELS[0]).resize((400, 300))
    photo.save(tmp_path / "photo.png")
    pixels = yoao.load_data(tmp_path / "photo.png", model)[0]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model.network))
    torch.testing.assert_close(model(pixels[None]), model.network(transform(photo)[None]))
    assert model.class_names[1] == "goldfish"

    ready = photo.resize((224, 224))
    ready.save(tmp_path / "ready.png")
    loaded = yoao.load_data(tmp_path / "ready.png", model)[0]
    assert np.array_equal((loaded * 255).round().permute(1, 2, 0), ready)
    with pytest.raises(yoao.InputError, match="normalises its own"):
        yoao.attack(model, pixels[None], normalize=(0.5, 0.5))
