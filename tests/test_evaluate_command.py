"""`yoao evaluate` and `yoao report`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import toys
from runs import rows, summary

NAMED = """import toys
model = toys.network()
model.class_names = ["=cmd()", "<script>alert(1)</script>", "x" * 300, "d", "e"]
"""


@pytest.fixture
def evaluate(command):
    return lambda *extra, **paths: command("--effort", "0.1", *extra, name="evaluate", **paths)


@pytest.mark.parametrize(
    ("norm", "eps"), [("linf", "0.7/255,2/255"), ("l2", "0.02,0.1"), ("l1", "0.3"), ("l2", None)]
)
def test_each_break_is_backed_by_its_file(evaluate, norm, eps):
    assert evaluate("--norm", norm, *(["--eps", eps] if eps else []))[0] == 0
    model, x = toys.network(), toys.images(20, grid=True)
    fooled = [row for row in rows() if row["status"] == "fooled"]
    for row in fooled:
        file = Path("run", row["image"])
        image = (
            to_tensor(Image.open(file)) if file.suffix == ".png" else torch.tensor(np.load(file))
        )
        assert toys.classes(model, image[None]) == int(row["predicted"]) != int(row["label"])
        distance = float(toys.size((image - x[int(row["id"])])[None], norm))
        assert distance == pytest.approx(float(row["distance"]), rel=1e-4)
        if eps:
            assert distance <= float(row["budget"]) + 1e-6
            assert (file.suffix == ".png") == (row["eight_bit"] == "1")
    assert fooled and summary()["clean_accuracy"] == 0.85
    assert summary()["robust_accuracy"] == ((17 - len(fooled)) / 20 if eps else None)


def test_a_gate_can_be_moved_without_a_new_run(evaluate):
    status, printed = evaluate("--eps", "1/255", "--fail-under", "0.01", "--json")
    figures = json.loads(printed)
    assert status == 0 and figures == summary() and 0 < figures["robust_accuracy"] < 0.85
    assert evaluate("--eps", "1/255", "--fail-under", "0.9")[0] == 1
    assert summary()["seconds"] == figures["seconds"] and summary()["passed"] is False


def test_reports_are_rebuilt_and_compared_from_the_folders_alone(evaluate, command):
    Path("weak.py").write_text(
        "import toys\nnet = toys.network()\ndef model():\n"
        "    return lambda x: net(x + 30 * (x - (x * 255).round().detach() / 255))"
    )
    evaluate("--eps", "0.4/255")
    evaluate("--eps", "0.4/255", model="weak.py:model", out="weak")
    evaluate("--eps", "0.4/255", "--limit", "10", out="fewer")
    evaluate("--eps", "0.01", "--norm", "l2", out="other")
    page = Path("run/report.html").read_bytes()
    for name in "run/report.html", "set.npz", "weak.py":
        Path(name).unlink()
    status, printed = command("run", "weak", name="report")
    assert status == 0 and "run 1 is more robust" in printed
    assert Path("run/report.html").read_bytes() == page
    assert "weak.py:model" in Path("run/comparison.html").read_text()
    assert "undecided" in command("run", "run", name="report")[1]
    for folder, cause in {
        "fewer": "different inputs",
        "other": "norm was",
        ".": "not a run",
    }.items():
        status, printed = command("run", folder, name="report")
        assert status == 2 and cause in printed


def test_the_report_stays_small_with_pictures_that_do_not_compress(evaluate):
    Path("wide.py").write_text(
        "import toys\nfrom torch import nn\n"
        "model = nn.Sequential(nn.AdaptiveAvgPool2d(8), toys.linear(classes=3000))"
    )
    np.save("noise.npy", np.random.default_rng(0).integers(0, 256, (13, 224, 224, 3), np.uint8))
    evaluate("--eps", "8/255", model="wide.py:model", data="noise.npy")
    assert summary()["fooled"] == 13 and 4e6 < Path("run/report.html").stat().st_size < 8e6


MEASURE = """<iframe src="run/report.html" width="340" height="600"></iframe><script>
onload = () => {
  const page = frames[0].document;
  document.body.textContent = "RESULT" + JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    drawn: [...page.images].map(image => image.naturalWidth > 0),
    scripts: page.scripts.length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    named: page.body.innerText.includes("alert(1)"),
  }) + "RESULT";
};
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser_on_a_narrow_screen(evaluate, tmp_path):
    Path("named.py").write_text(NAMED)
    evaluate("--eps", "4/255", model="named.py:model")
    assert "'=cmd()" in {row["label_name"] for row in rows()} | {
        r["predicted_name"] for r in rows()
    }
    Path("measure.html").write_text(MEASURE)
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    browser = subprocess.run(
        [
            "chromium", "--headless", "--disable-gpu", "--disable-background-networking",
            "--disable-component-update", "--no-first-run", "--allow-file-access-from-files",
            f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * as_root,
            "--dump-dom", (tmp_path / "measure.html").as_uri(),
        ],
        capture_output=True, text=True, check=True, timeout=120,
    )  # fmt: skip
    seen = json.loads(browser.stdout.split("RESULT")[1])
    assert len(seen["drawn"]) > 10 and all(seen.pop("drawn"))
    assert seen == {"overflow": 0, "scripts": 0, "fetched": 0, "named": True}
