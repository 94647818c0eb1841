"""Nothing old goes until the new run is finished, and never a file that the run reads."""

import errno
import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import toys
from runs import results, rows, summary
from yoao.store.run_folder import RunFolder

STORED = Path(__file__).parent / "stored"
COMMANDS = json.loads((STORED / "commands.json").read_text())


class Killed(BaseException):
    pass


def files(folder="run"):
    """All that a user sees there."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if "/." not in path.as_posix()}


@pytest.fixture
def usual(command):
    shutil.copytree(STORED, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("1"))

    def run(name, *extra, out="run"):
        _, _, model, _, data, *words = COMMANDS[name].split()
        return command(*words, *extra, name=name, model=model, data=data, out=out)

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_that_fails_at_its_very_end_leaves_the_old_one_and_goes_on(usual, monkeypatch, name):
    finish = RunFolder.finish

    def full(folder, content):
        if folder.home != Path("run"):
            return finish(folder, content)
        raise OSError(errno.ENOSPC, "No space left on device")

    usual(name)
    Path("run/config.json").write_text("mine")
    old = files()
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", full)
        status, printed = usual(name, "--seed", "1", "--overwrite")
    assert status == 2 and "No space left" in printed and files() == old
    assert usual(name)[0] == 0 and files() == old

    assert usual(name, "--seed", "1", out="fresh")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "store_piece", None)  # Every chunk is stored already.
        status, printed = usual(name, "--seed", "1", "--overwrite")
    assert status == 0 and ".replacement" not in printed
    inner = "/evaluation" * (name == "train")
    assert results(f"run{inner}") == results(f"fresh{inner}")
    assert {*os.listdir("run")} == {*os.listdir("fresh"), "config.json"}  # noqa: PTH208


@pytest.mark.parametrize("name", ["attack", "evaluate", "compare"])
def test_a_bad_label_in_the_last_pool_costs_no_old_file(command, name):
    extra = {"attack": [], "evaluate": ["--eps", "1/255"], "compare": ["--methods", "once"]}[name]
    x = toys.images(520, grid=True)
    labels = torch.cat([(toys.classes(toys.network(), x[:-1]) + 1) % 5, torch.tensor([7])])
    np.savez("late.npz", images=(x * 255).round().byte(), labels=labels)
    command()
    old = files()
    status, printed = command(*extra, "--overwrite", name=name, data="late.npz")
    assert status == 2 and "label 7" in printed and files() == old
    assert command("--limit", "5", "--overwrite")[0] == 0 and len(rows()) == 5
    assert not Path("run/.replacement").exists() and not Path("run/methods").exists()


def test_a_comparison_that_never_began_leaves_no_folder(command):
    arrays = dict(np.load("set.npz"))
    arrays["labels"][-1] = 7
    np.savez("bad.npz", **arrays)
    assert command("--methods", "once", name="compare", data="bad.npz")[0] == 2
    assert not Path("run").exists()


def test_a_kill_at_any_step_of_the_exchange_leaves_one_whole_run(command, monkeypatch):
    command("--methods", "once", "--limit", "5", name="compare", out="old")
    command("--limit", "4", out="new")
    for last in count():
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("old", "run")
        steps = count()

        def mortal(change, last=last, steps=steps):
            def step(*arguments, **options):
                if Path("run/.replacement/summary.json").exists() and next(steps) >= last:
                    raise Killed
                return change(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for name in "replace", "unlink", "rmdir":
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                command("--limit", "4", "--overwrite")
                break
            except Killed:
                pass
        assert command("run", name="report")[0] == 0
        assert results("run") == results("new") and summary()["count"] == 4
        assert not Path("run/compare.csv").exists()
    assert last > 20


def write_inputs_into_the_run():
    model, folder = toys.network(), Path("run/images")
    (folder / "net.py").write_text("import toys\nmodel = toys.network()")
    torch.save(model.state_dict(), folder / "weights.pt")
    save_file(model.state_dict(), folder / "weights.safetensors")
    Path("loads.py").write_text(
        "import toys, torch\nmodel = toys.network()\n"
        "model.load_state_dict(torch.load('run/images/weights.pt'))\n"
    )
    Path("maps.py").write_text(
        "import toys\nfrom safetensors.torch import load_file\nmodel = toys.network()\n"
        "model.load_state_dict(load_file('run/images/weights.safetensors'))"
    )
    Image.new("L", (8, 8), 255).save(folder / "mask.png")
    np.save(folder / "v.npy", np.full((3, 8, 8), 2 / 255, np.float32))
    shutil.copy("set.npz", folder)
    examples = [Path("run", row["image"]) for row in rows() if row["image"]]
    Path("table.csv").write_text("path,label\n" + "".join(f"{path},0\n" for path in examples))
    Path("links").mkdir()
    Path("links/a.png").symlink_to(examples[0].resolve())
    Path("shortcut").symlink_to("run/images")
    (folder / "outward.npz").symlink_to(Path("set.npz").resolve())


@pytest.mark.parametrize(
    "words",
    [
        "attack --data run/images",
        "attack --data table.csv",
        "attack --data links",
        "attack --data shortcut/set.npz",
        "attack --data run/images/outward.npz",
        "attack --data links/../run/images/set.npz",
        "attack --model run/images/net.py:model",
        "attack --model loads.py:model",
        "attack --model maps.py:model",
        "attack --substitute run/images/net.py:model",
        "attack --weights run/images/weights.safetensors",
        "attack --mask run/images/mask.png",
        "attack --cache run/pools",
        "compare --methods once --transfer run/images/net.py:model",
        "evaluate --eps 1/255 --data table.csv",
        "universal --perturbation run/images/v.npy",
        "universal --eps 4/255 --test table.csv",
        "train --eps 1/255 --test table.csv",
    ],
)
def test_a_run_never_removes_what_it_reads(command, words):
    command()
    write_inputs_into_the_run()
    old, (name, *extra) = files(), words.split()
    status, printed = command(*extra, "--overwrite", name=name)
    assert status == 2 and "part of the run in run" in printed and files() == old


@pytest.mark.parametrize("option", ["--annotations run/images/scenes.json", "--mask masks"])
def test_a_detectors_annotations_and_masks_stay_too(usual, option):
    usual("detect")
    shutil.copy("scenes.json", "run/images")
    Path("masks").mkdir()
    for image in Path("run/images").glob("*.png"):
        Path("masks", image.name).symlink_to(image.resolve())
    old = files()
    status, printed = usual("detect", *option.split(), "--overwrite")
    assert status == 2 and "part of the run in run" in printed and files() == old


def test_inputs_may_lie_beside_a_run(command):
    command()
    shutil.copy("set.npz", "run")
    Path("run/net.py").write_text("import toys\nmodel = toys.network(1)")
    extra = "--overwrite", "--cache", "run/cache"
    assert command(*extra, model="run/net.py:model", data="run/set.npz")[0] == 0
    assert Path("run/set.npz").read_bytes() == Path("set.npz").read_bytes()


@pytest.mark.parametrize("out", ["photos", "photos/adv", "photos/0/adv", "photos/-runs/first"])
def test_a_runs_output_is_never_its_data(command, out):
    arrays = np.load("set.npz")
    for place, (image, label) in enumerate(zip(arrays["images"], arrays["labels"], strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{place}.png")
    for extra in [], [], ["--overwrite"], ["--overwrite", "--seed", "1"]:
        assert command(*extra, data="photos", out=out)[0] == 0
        assert (summary(out)["count"], summary(out)["clean_accuracy"]) == (20, 0.85)
