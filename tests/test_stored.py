"""What earlier releases wrote still opens. stored/write.py says how it was made."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import yoao
from runs import results, rows, summary
from yoao.store.tensors import read_tensors, write_tensors
from yoao.training.universal import Fitter

STORED = Path(__file__).parent / "stored"
COMMANDS = json.loads((STORED / "commands.json").read_text())


@pytest.fixture(autouse=True)
def again(command):
    """Runs a stored folder's own command, in a copy of it all."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)

    def run(folder, *extra):
        name, _, model, _, data, *words = COMMANDS[folder.removesuffix("-stopped")].split()
        return command(*words, *extra, name=name, model=model, data=data, out=f"1/{folder}")

    return run


@pytest.mark.parametrize("name", [*COMMANDS, "reproduce"])
def test_each_command_has_its_report(command, name):
    assert command(f"1/{name}", name="report")[0] == 0
    page = Path("1", name, "report.html").read_text(encoding="utf-8")
    assert f"yoao {name} " in page and "data:image/png" in page


@pytest.mark.parametrize("name", ["attack", "evaluate"])
def test_a_stored_run_is_ranked_beside_a_new_one(command, again, name):
    again(f"{name}-stopped", "--overwrite", "--seed", "1")
    status, printed = command(f"1/{name}", f"1/{name}-stopped", name="report")
    assert status == 0 and "undecided" in printed


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_is_shown_as_it_is(again, name):
    status, printed = again(name)
    assert status == 0 and "Report:" in printed, printed
    for file in filter(Path.is_file, (STORED / "1" / name).rglob("*")):
        if file.name != "summary.json":
            assert file.relative_to(STORED).read_bytes() == file.read_bytes()
    assert summary(f"1/{name}")["clean_accuracy"] == summary(STORED / "1" / name)["clean_accuracy"]


@pytest.mark.parametrize("name", ["attack", "evaluate", "compare", "detect"])
def test_a_stopped_run_keeps_its_pool_and_goes_on(again, name):
    [piece] = Path(f"1/{name}-stopped").rglob("pools/0.json")
    content = json.loads(piece.read_text())
    content["content"]["rows"][0]["forwards"] = "12345"
    piece.write_text(json.dumps(content))
    status, printed = again(f"{name}-stopped")
    assert status == 0, printed
    found, whole = rows(f"1/{name}-stopped"), rows(f"1/{name}")
    assert found[0]["forwards"] == "12345"
    assert [(r["id"], r["status"]) for r in found] == [(r["id"], r["status"]) for r in whole]
    assert all(Path(f"1/{name}-stopped", row["image"]).exists() for row in found)


def marked(record):
    return json.dumps(json.loads(record) | {"seconds": 12345})


def test_training_goes_on_from_its_checkpoint(again):
    tensors, notes = read_tensors(checkpoint := Path("1/train-stopped/checkpoint.safetensors"))
    write_tensors(checkpoint, tensors, **notes | {"record": marked(notes["record"])})
    status, printed = again("train-stopped")
    assert status == 0, printed
    assert summary("1/train-stopped")["seconds"] > 12345
    ours, theirs = (summary(f"1/{name}")["history"] for name in ("train-stopped", "train"))
    assert len(ours) == 3 and ours[0]["loss"] == theirs[0]["loss"]
    assert ours[-1]["loss"] == pytest.approx(theirs[-1]["loss"], rel=0.05)


def test_a_universal_fit_goes_on_from_its_checkpoint(again, monkeypatch):
    fit, starts = Fitter.fit, []
    monkeypatch.setattr(Fitter, "fit", lambda f, *a: starts.append(f.done) or fit(f, *a))
    assert again("universal-stopped")[0] == 0 and starts == [100]
    assert results("1/universal-stopped").keys() == results("1/universal").keys()


@pytest.mark.parametrize(
    ("file", "prefix"),
    [("train/model.safetensors", ""), ("train-stopped/checkpoint.safetensors", "last.")],
)
def test_stored_weights_load(file, prefix):
    model = yoao.load_model("nets.py:classifier", f"1/{file}")
    assert torch.equal(model[3].weight, load_file(f"1/{file}")[f"{prefix}3.weight"])


def test_a_changed_model_is_not_given_a_stored_run(again):
    Path("nets.py").write_text(Path("nets.py").read_text().replace("nn.ReLU()", "nn.Softplus()"))
    status, printed = again("attack")
    assert status == 2 and "the model" in printed


@pytest.mark.parametrize("name", ["classifier", "Slow"])
def test_a_stored_cache_opens_and_loses_no_entry(name):
    def keys():
        with closing(sqlite3.connect("1/cache/gradients.sqlite")) as database:
            return set(database.execute("SELECT key FROM contents"))

    model, before = yoao.load_model(f"nets.py:{name}"), keys()
    x = torch.tensor(np.load("set.npz")["images"]).permute(0, 3, 1, 2) / 255
    cached = yoao.attack(model, x, cache="1/cache")
    assert torch.allclose(cached.adversarial, yoao.attack(model, x).adversarial)
    assert len(before) == 12 and keys() >= before


def without(key):
    def edit(content):
        return json.dumps({k: v for k, v in json.loads(content).items() if k != key}).encode()

    return edit


@pytest.mark.parametrize(
    ("name", "file", "edit"),
    [
        ("attack", "run.json", without("settings")),
        ("attack", "run.json", without("versions")),
        ("attack", "results.csv", lambda content: content.decode().encode("utf-16")),
        ("evaluate", "summary.json", without("budgets")),
        ("compare", "summary.json", without("methods")),
        ("train", "evaluation/summary.json", without("count")),
        ("detect", "originals/0.png", lambda _: next(Path("1/attack").rglob("*.png")).read_bytes()),
    ],
)
def test_an_edited_folder_is_named_and_can_be_replaced(command, again, name, file, edit):
    (path := Path("1", name, file)).write_bytes(edit(path.read_bytes()))
    for status, printed in command(f"1/{name}", name="report"), again(name):
        assert status == 2 and "damaged" in printed and "--overwrite" in printed
    assert again(name, "--overwrite")[0] == 0
