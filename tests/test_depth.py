"""Images of more than 8 bits, from loading to saving; and the limit on photos at full size."""

import base64
import io
import os
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from torch.utils.data import Subset
from torchvision.transforms import v2

import toys
import yoao
from files import noise, save
from runs import rows, summary
from yoao.core.preprocessing import Preprocessing
from yoao.data import memory

SCANS = np.random.default_rng(0).integers(900, 4096, (20, 8, 8), dtype=np.uint16)
COLOUR = np.random.default_rng(1).integers(65536, size=(5, 7, 3), dtype=np.uint16)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def deep(data):
    assert data.levels == 65536
    return (data.read(slice(None)).inputs * 65535).round().permute(0, 2, 3, 1).squeeze().numpy()


def read_png(path):
    """By the specification, for files without filters: Pillow would drop the low bytes."""
    content, (width, height) = Path(path).read_bytes(), Image.open(path).size
    raw = zlib.decompressobj().decompress(content.partition(b"IDAT")[2])
    lines = np.frombuffer(raw, np.uint8).reshape(height, -1)
    assert content[24] == 16 and not lines[:, 0].any()
    return lines[:, 1:].copy().view(">u2").reshape(height, width, -1).astype(int)


@pytest.mark.parametrize(
    ("suffix", "kind"), [("png", "u2"), ("tif", "u2"), ("pgm", "u2"), ("tif", "i4"), ("tif", "f4")]
)
def test_scans_keep_every_level(suffix, kind):
    scans = SCANS.copy()
    scans[0] %= 200  # This dark one is no 8-bit image.
    for i, scan in enumerate(scans):
        save(f"scans/{i:02}.{suffix}", scan.astype(kind))
    assert np.array_equal(deep(yoao.load_data("scans")), scans)


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
def test_colour_keeps_every_level(options):
    tifffile.imwrite("a.tif", COLOUR, photometric="rgb", **options)
    assert np.array_equal(deep(yoao.load_data("a.tif")), COLOUR)


def test_arrays_keep_every_level():
    np.savez("set.npz", images=SCANS)
    assert np.array_equal(deep(yoao.load_data("set.npz")), SCANS)
    assert np.array_equal(deep(yoao.load_data("set.npz", toys.network()))[..., 2], SCANS)


def test_wide_files_of_8_bit_levels_or_of_shares():
    save("whole.tif", np.full((4, 4), 200, np.int32))
    save("shares.tif", np.full((4, 4), 0.3001, np.float32))
    save("signed.tif", np.full((4, 4), -1000, np.int32))
    data = yoao.load_data("whole.tif")
    assert data.levels == 256 and (data[0] == 200 / 255).all()
    assert (deep(yoao.load_data("shares.tif")) == round(0.3001 * 65535)).all()
    with pytest.raises(yoao.InputError, match="-1000"):
        yoao.load_data("signed.tif")


def test_8_bit_files_among_deep_ones_keep_their_values():
    save("set/a.png", shallow := noise(1, shape=(8, 8))[0])
    save("set/b.png", SCANS[0])
    assert np.array_equal(deep(yoao.load_data("set")), [257 * shallow.astype(int), SCANS[0]])


@pytest.mark.parametrize(
    ("levels", "white"), [(SCANS[0], 65535), (SCANS[0].astype("i4") % 256, 255)]
)
def test_a_data_set_of_pillows_images_keeps_its_depth(levels, white):
    model, data = toys.linear(shape=(1, 8, 8)), Subset([Image.fromarray(levels)], [0])
    result = yoao.attack(model, data, norm="linf", eps=0, levels=None)
    assert np.array_equal((result.adversarial[0, 0] * white).round(), levels)


def test_a_resize_keeps_the_depth():
    rows, columns = np.mgrid[:90, :120]
    scan = (2000 + 60 * np.sin(rows / 9) + 40 * np.cos(columns / 11)).round().astype(np.uint16)
    save("a.png", scan)
    floats = Image.fromarray(scan.astype(np.float32))
    assert abs(deep(yoao.load_data("a.png", size=32)) - ImageOps.fit(floats, (32, 32))).max() <= 0.5
    model, own = toys.linear(), v2.Compose([v2.Resize(40), v2.CenterCrop(32), v2.PILToTensor()])
    model.preprocessing = Preprocessing((1, 32, 32), own, "")
    assert abs(deep(yoao.load_data("a.png", model)) - own(floats)[0].numpy()).max() <= 0.5
    model.preprocessing = Preprocessing((1, 32, 32), lambda p: own(p.convert("L")), "")
    # In 8 bits the whole scan would lie within one level, of 257.
    assert abs(deep(yoao.load_data("a.png", model)) - own(floats)[0].numpy()).max() < 2


def test_the_robust_accuracy_of_scans_is_that_of_their_levels():
    means = 1000 + np.array([-300, -90, -30, 20, 45, 70, 200, 260])
    for i, mean in enumerate(means):
        save(f"scans/{int(mean > 1000)}/{i}.png", np.full((4, 4), mean, np.uint16))

    def model(x):
        return (65535 * x.mean((1, 2, 3))[:, None] - 1000) * torch.tensor([-1.0, 1.0])

    assert yoao.evaluate(model, yoao.load_data("scans"), eps=50 / 65535).robust_accuracy == 5 / 8


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["attack", "evaluate", "universal", "compare"])
def test_examples_are_saved_and_shown_at_their_depth(command, name, channels):
    for i, scan in enumerate(SCANS):
        save(f"scans/{i}.png", scan)
    Path("net.py").write_text(
        "import torch, toys\n"
        f"def build(): return torch.nn.Sequential(torch.nn.Conv2d({channels}, {channels}, 1)"
        f".apply(scale), toys.linear(shape=({channels}, 8, 8)))\n"
        "def scale(c): torch.nn.init.dirac_(c.weight).data.mul_(16); c.bias.data.fill_(-0.1)\n"
    )
    own = {"compare": ["--methods", "once,pgd"], "universal": ["--epochs", "30"]}.get(name, [])
    budget = "--norm", "linf", "--eps", "500/65535"
    assert command(*budget, *own, name=name, model="net.py:build", data="scans")[0] == 0
    model, fooled = yoao.load_model("net.py:build"), [row for row in rows() if row["image"]]
    assert fooled
    for row in fooled:
        saved = read_png(Path("run", row["image"]))
        assert 0 < abs(saved - SCANS[int(Path(row["id"]).stem), ..., None]).max() <= 500
        again = torch.tensor(saved).permute(2, 0, 1)[None] / 65535
        assert toys.classes(model, again) == int(row["predicted"]) != int(row["label"])
        assert torch.equal(yoao.load_data(Path("run", row["image"])).read([0]).inputs, again)
        assert row.get("saved", "1") == "1"
    page = Path("run/report.html").read_text()
    pictures = (base64.b64decode(text) for text in re.findall(r"png;base64,([^\"]+)", page))
    small = [p for p in map(Image.open, map(io.BytesIO, pictures)) if p.size == (8, 8)]
    assert "16 bits deep" in page and small and all(np.max(p) > 127 for p in small)


def test_8_bit_examples_of_deep_images_on_request(command):
    for i, scan in enumerate(SCANS):
        save(f"scans/{i}.png", 12 * scan)
    assert command("--levels", "256", data="scans")[0] == 0
    saved = yoao.load_data("run/images", toys.network())
    assert saved.levels == 256 and len(saved) == summary()["fooled"] > 0
    assert "which the loader" in command("--full-size", "--size", "4", data="scans", out="b")[1]


@pytest.mark.real
def test_deep_pngs_agree_with_libpng():
    from torchvision.io import decode_image

    files = sorted(Path(os.environ["YOAO_DATA"], "formats/pngsuite").glob("bas*16.png"))
    assert len(files) == 8
    for file in files:
        levels = decode_image(str(file)).float() / 65535
        alpha = levels[-1] if len(levels) % 2 == 0 else 1
        expected = 1 - (1 - levels[: 1 if len(levels) < 3 else 3]) * alpha
        assert (yoao.load_data(file)[0] - expected).abs().max() < 1e-5, file.name


def test_a_photo_too_large_for_the_memory_is_refused_before_any_work(command, monkeypatch):
    save("photos/a.png", noise(1)[0])
    Path("photos/z.ppm").write_bytes(b"P6 6000 4000 255 ")
    monkeypatch.setattr(memory, "memory", lambda: 4 * 10**9)
    status, printed = command("--full-size", "--size", "8", data="photos")
    assert status == 2 and re.search(r"z.ppm needs .* GB.* shrink it to 13,\d{3},\d{3}", printed)
    assert not Path("run").exists()
    Path("photos/z.ppm").write_bytes(b"P6 4032 3024 255 ")
    assert command("--full-size", "--size", "8", data="photos", out="fits")[0] == 0
    hungry = "--full-size", "--size", "8", "--method", "deepfool"
    assert "shrink it to 7," in command(*hungry, data="photos")[1]
    Path("photos/z.ppm").write_bytes(b"P6 9000 8000 255 ")
    assert "64,000,000 pixels" in command("--full-size", "--size", "8", data="photos")[1]
