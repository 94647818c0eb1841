import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import toys
import yoao
from runs import rows, summary
from yoao.attacks import METHODS


@pytest.mark.parametrize(("method", "norm"), toys.METHODS_AND_NORMS)
def test_the_saved_files_bear_out_the_table(command, method, norm):
    effort = ["--steps", "200"] * (method == "square") + ["--queries", "40"] * toys.has_a_cap(
        method
    )
    status, printed = command("--method", method, "--norm", norm, *effort)
    assert status == 0 and "85.0%" in printed
    model, x, found = toys.network(), toys.images(20, grid=True), rows()
    fooled = [row for row in found if row["status"] == "fooled"]
    assert [row["status"] for row in found[:3]] == ["already_wrong"] * 3
    assert len(list(Path("run/images").rglob("*.png"))) == len(fooled) > 0
    for row in fooled:
        image = to_tensor(Image.open(Path("run", row["image"])))[None]
        assert toys.classes(model, image) == int(row["predicted"]) != int(row["label"])
        distance = float(toys.size(image - x[int(row["id"])], norm))
        assert distance == pytest.approx(float(row["distance"]), rel=1e-5)
    median = np.median([float(row["distance"]) for row in found[3:]])
    assert summary().items() >= {
        "format_version": 1, "count": 20, "clean_accuracy": 0.85, "success_rate": len(fooled) / 17,
        "median_distance": median if np.isfinite(median) else None,
    }.items()  # fmt: skip
    page = Path("run/report.html").read_text()
    pictures = 3 * min(len(fooled), 12) + toys.has_a_cap(method)  # and the plot against queries
    assert page.count("data:image/png") == pictures and "http" not in page


def test_the_images_folder_is_labelled_data_that_the_model_gets_wrong(command):
    command()
    command(data="run/images", out="again")
    assert summary("again")["already_wrong"] == summary("again")["count"] == 17
    assert summary("again")["success_rate"] is None


def test_continuous_examples_are_not_passed_off_as_png(command):
    command("--levels", "none", "--method", "deepfool")
    row = rows()[3]
    image = torch.tensor(np.load(Path("run", row["image"])))
    assert toys.classes(toys.network(), image[None]) == int(row["predicted"])
    assert not list(Path("run").rglob("*.png"))


def test_another_range_gives_the_same_files(command):
    Path("wide.py").write_text(
        "import toys\ndef model():\n    net = toys.network()\n    return lambda x: net(x / 255)"
    )
    command("--method", "deepfool")
    command("--method", "deepfool", "--bounds", "0,255", model="wide.py:model", out="wide")
    for plain, wide in zip(rows()[3:], rows("wide")[3:], strict=True):
        assert Path("run", plain["image"]).read_bytes() == Path("wide", wide["image"]).read_bytes()


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_works(command):
    command("--limit", "9")
    Path("run/notes.txt").write_text("mine")
    status, message = command()
    assert status == 2 and "--overwrite" in message
    assert command("--overwrite", "--size", "5")[0] == 2
    assert command("--overwrite", data="run/images")[0] == 2
    assert summary()["count"] == 9
    assert command("--overwrite", "--limit", "4")[0] == 0
    assert len(rows()) == 4 and len(list(Path("run/images").rglob("*.png"))) == 1
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_never_cleared(command):
    Path("run/images").mkdir(parents=True)
    Path("run/images/holiday.jpg").touch()
    Path("run/run.json").write_text("{}")
    assert command("--overwrite")[0] == 2 and Path("run/images/holiday.jpg").exists()


def test_file_names_stay_text_and_never_collide(command):
    Path("photos").mkdir()
    pixels = np.load("set.npz")["images"]
    names = ["=1+1.png", "<script>x.png", "[bold]é.png", "a.bmp", "a.png"]
    for name, image in zip(names, pixels, strict=False):
        Image.fromarray(image).save(Path("photos", name))
    assert command(data="photos")[0] == 0
    assert "'=1+1.png" in [row["id"] for row in rows()]
    assert len({row["image"] for row in rows()}) == 5
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "<script>" not in page and "&lt;script&gt;x.png" in page and ">=1+1.png" in page
    assert summary()["clean_accuracy"] is None


def test_a_mask_file(command):
    mask = np.zeros((8, 8), np.uint8)
    mask[:4] = 255
    Image.fromarray(mask).save("mask.png")
    command("--mask", "mask.png")
    saved = np.array(Image.open(Path("run", rows()[3]["image"])))
    changed = saved != np.load("set.npz")["images"][3]
    assert changed[:4].any() and not changed[4:].any()


@pytest.mark.parametrize(
    ("extra", "paths", "message"),
    [
        ([], {"data": "missing.npz"}, "no file or folder missing.npz"),
        ([], {"data": toys.__file__}, "No image can be read"),
        ([], {"model": "missing.py:build"}, "no file missing.py"),
        ([], {"model": f"{toys.__file__}:absent"}, "no function 'absent'"),
        ([], {"model": "resnet18"}, "timm:NAME"),
        ([], {"model": "timm:resnet19"}, "no model 'resnet19'"),
        ([], {"model": "timm:resnet18.tv_in1k"}, "connection to huggingface.co"),
        ([], {"out": "set.npz"}, "is a file"),
        ([], {"out": "set.npz/run"}, "Not a directory"),
        (["--size", "12"], {}, "3, 12, 12)"),
        (["--eps", "8", "--norm", "linf"], {}, "8/255"),
        (["--method", "best"], {}, "no method 'best'"),
        (["--normalize", "imagenet"], {}, "write it as 0.485"),
        (["--device", "gpu"], {}, "try cpu"),
        (["--limit", "0"], {}, "at least 1"),
        (["--targets", "zebra"], {}, "'zebra'"),
    ],
)
def test_bad_input_gives_one_sentence_and_no_folder(command, monkeypatch, extra, paths, message):
    def unreachable(*arguments):
        raise ConnectionError("refused\nand more lines")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr("huggingface_hub.file_exists", unreachable)
    status, printed = command(*extra, **paths)
    assert status == 2 and message in printed and printed.count("\n") == 1
    assert not Path("run").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["attack", "--help"]])
def test_help_does_not_import_torch(arguments):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "yoao", *arguments],
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert "Usage" in run.stdout and "typer" in run.stderr and "torch" not in run.stderr


@pytest.mark.parametrize("target", ["sea lion", "Sea_Lion", "2"])
def test_a_target_by_name_or_index(command, target):
    Path("named.py").write_text(
        "import toys\nmodel = toys.network()\nmodel.class_names = ['a', 'b', 'sea lion', 'd', 'e']"
    )
    assert command("--targets", target, "--method", "tight", model="named.py:model")[0] == 0
    assert {row["predicted_name"] for row in rows() if row["status"] == "fooled"} == {"sea lion"}


def test_a_methods_own_options(command):
    command("--method", "deepfool", "--option", "rivals=2", "--option", "exhaustive=True")
    assert all(int(row["backwards"]) == 2 * int(row["steps"]) for row in rows())
    assert command("--option", "rivals", out="other")[0] == 2


def table():
    with Path("run/compare.csv").open() as file:
        return {line["method"]: line for line in csv.DictReader(file)}


def test_compare_gives_each_method_the_figures_of_its_own_run(command):
    extra = "--methods", "once, fgsm,pgd", "--norm", "linf", "--eps", "2/255", "--steps", "3"
    status, printed = command(*extra, name="compare")
    assert status == 0 and all(word in printed for word in ("once", "fgsm", "pgd", "Saved"))
    command("--method", "pgd", "--eps", "2/255", "--steps", "3", out="alone")
    line = table()["pgd"]
    assert (
        float(line["success_rate"]) == float(line["saved_rate"]) == summary("alone")["success_rate"]
    )
    assert (
        float(line["success_rate_low"])
        < float(line["success_rate"])
        < float(line["success_rate_high"])
    )
    assert float(line["mean_l2"]) == pytest.approx(summary("alone")["mean_l2"])
    assert len(rows()) == 60 and all(Path("run", row["image"]).exists() for row in rows())
    assert Path("run/report.html").read_text().count("<h3>") == 6
    assert command("--methods", "once", "--overwrite", name="compare")[0] == 0
    assert [path.name for path in Path("run/methods").iterdir()] == ["once"]


@pytest.mark.parametrize(
    ("words", "norm", "eps"),
    [
        ("once,tight,pgd", "linf", 8 / 255),
        ("once,tight", "l2", None),
        ("yoao,pgd", "l2", 1),
        ("pifgsmpp,fgsm", "linf", 8 / 255),
        ("tight,sparsefool", "l1", None),
        ("fgsm,pgd --eps 2/255", "linf", 2 / 255),
        ("once,pgd --norm l2", "l2", 1),
        ("once,pgd --bounds 0,2", "linf", 16 / 255),
    ],
)
def test_compare_holds_all_methods_to_one_threat(command, words, norm, eps):
    status, printed = command("--methods", *words.split(), "--limit", "8", name="compare")
    assert status == 0 and f"{norm}, {'budget' if eps else 'no budget'}" in printed
    assert {(line["norm"], line["eps"]) for line in summary()["methods"]} == {(norm, eps)}
    distances = [float(row["distance"]) for row in rows() if row["status"] == "fooled"]
    assert max(distances) <= (eps or np.inf) * 1.00001


@pytest.mark.parametrize("method", [n for n, m in METHODS.items() if "early_stop" in m.options])
def test_transfer_is_of_attacks_that_ran_to_their_end(command, method):
    extra = "--methods", method, "--steps", "6", "--eps", "30/255"
    command(*extra, "--transfer", toys.SPEC, name="compare")
    command(*extra, "--option", f"{method}.early_stop=True", name="compare", out="early")
    assert (
        table()[method]["mean_steps"] == "6.0" and summary("early")["methods"][0]["mean_steps"] < 6
    )


def test_compare_shows_what_saving_and_another_model_undo(command):
    Path("other.py").write_text(
        "import toys\nmodel = toys.network()\nmodel[-1].bias.data[0] += 0.1"
    )
    extra = "--methods", "deepfool,fgsm", "--levels", "none", "--transfer", "other.py:model"
    assert command(*extra, name="compare")[0] == 0
    assert (
        float(table()["deepfool"]["saved_rate"]) < float(table()["deepfool"]["success_rate"]) == 1
    )
    other, x = yoao.load_model("other.py:model"), toys.images(20, grid=True)
    verdicts = [
        toys.classes(
            other, (torch.tensor(np.load(Path("run", row["image"])))[None] * 255).round() / 255
        )
        != int(row["label"])
        if row["image"]
        else False
        for row in rows()[3:20]
        if toys.classes(other, x[int(row["id"])][None]) == int(row["label"])
    ]
    assert float(table()["deepfool"]["transfer_rate"]) == pytest.approx(
        float(sum(verdicts)) / len(verdicts)
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--methods", "once,best"], "no method 'best'"),
        (["--methods", "once,fgsm", "--norm", "l2"], "fgsm has no norm 'l2'"),
        (
            ["--methods", "once,fgsm", "--option", "fgsm.eps=0.001", "--option", "once.eps=0.001"],
            "under one grey level",
        ),
        (["--methods", "once,pgd", "--eps", "8/255"], "give the norm too"),
        (["--methods", "once,pgd", "--option", "pgd.eps=2/255"], "pgd has linf 2/255"),
        (["--methods", "once,pgd", "--option", "once.norm=l2"], "One table holds one threat"),
        (["--methods", "fgsm,onepixel"], "share no norm"),
        (["--methods", "pgd", "--transfer", toys.SPEC, "--option", "pgd.early_stop=True"], "early"),
        (["--methods", "once", "--option", "steps=2"], "pgd.steps=40"),
        (["--methods", "once", "--transfer", "two.py:model"], "2 classes, not 5"),
    ],
)
def test_compare_refuses_before_it_starts(command, extra, message):
    Path("two.py").write_text("import toys\nmodel = toys.linear(classes=2)")
    status, printed = command(*extra, name="compare")
    assert status == 2 and message in printed and not Path("run").exists()


def test_compare_holds_a_saved_example_to_the_floor_on_confidence(command):
    extra = "--methods", "tight", "--levels", "none", "--confidence", "0.4"
    assert command(*extra, name="compare")[0] == 0
    fooled = [row for row in rows() if row["status"] == "fooled"]
    examples = torch.tensor(np.stack([np.load(Path("run", row["image"])) for row in fooled]))
    confident = toys.network()((examples * 255).round() / 255).softmax(1).amax(1) > 0.4
    assert not confident.all()
    assert [row["saved"] == "1" for row in fooled] == confident.tolist()


def test_compare_keeps_the_depth_of_deep_images(command):
    Path("scan.py").write_text(
        "import torch\ndef model():\n"
        "    return lambda x: (65535 * x.mean((1, 2, 3))[:, None] - 1000) * torch.tensor([-1, 1])"
    )
    for label, level in enumerate((960, 1040)):
        Path(f"scans/{label}").mkdir(parents=True)
        scan = (level + np.arange(64) % 3).astype(np.uint16).reshape(8, 8)
        Image.fromarray(scan).save(f"scans/{label}/a.png")
    extra = "--methods", "once,fgsm", "--norm", "linf", "--eps", "50/65535"
    status, printed = command(*extra, name="compare", model="scan.py:model", data="scans")
    assert status == 0 and "16-bit grid" in printed
    assert [line["saved_rate"] for line in summary()["methods"]] == [1, 1]
    assert np.array(Image.open("run/originals/1.png")).min() == 960


def test_a_universal_perturbation_is_fitted_and_scored_on_their_own_splits(command):
    x = (toys.images(50, grid=True) * 255).round().byte()
    y = torch.zeros(50).long()
    np.savez("both.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    extra = "--eps", "8/255", "--epochs", "1"
    status, printed = command(*extra, name="universal", data="both.npz")
    assert status == 0 and "the test split" in printed
    assert (summary()["fitted_on"], summary()["count"]) == (40, 10)
    status, printed = command(*extra, "--test", "set.npz", name="universal", out="same")
    assert status == 2 and "in the training data" in printed


@pytest.mark.parametrize("array", [None, np.full((3, 8, 8), 1e300), np.zeros((3, 0, 8))])
def test_a_file_that_is_no_perturbation_is_refused(command, array):
    np.save("v.npy", np.zeros(1) if array is None else array)
    file = "set.npz" if array is None else "v.npy"
    status, printed = command("--perturbation", file, name="universal")
    assert status == 2 and file in printed
