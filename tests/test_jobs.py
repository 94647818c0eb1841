"""Python and the command run the same jobs, with or without a folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import detectors
import runs
import toys
import yoao
from yoao.attacks.runner import Runner
from yoao.runs import devices
from yoao.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::yoao.AttackWarning")


def saved_set():
    """What the `command` fixture wrote, as tensors."""
    with np.load("set.npz") as file:
        return torch.tensor(file["images"]).permute(0, 3, 1, 2) / 255, torch.tensor(file["labels"])


def labelled(count=20, **kind):
    model, x = toys.network(), toys.images(count, **kind)
    labels = toys.classes(model, x)
    labels[:3] = (labels[:3] + 1) % 5
    return model, x, labels


def in_processes(*scripts):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return [
        subprocess.run([sys.executable, "-c", s], env=environment, capture_output=True, text=True)
        for s in scripts
    ]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


JOBS = {
    "attack": ("--method tight --norm linf", {"method": "tight", "norm": "linf"}),
    "evaluate": ("--eps 2/255,4/255 --effort 0.2", {"eps": ["2/255", "4/255"], "effort": 0.2}),
    "compare": (
        f"--methods fgsm,pgd --eps 2/255,8/255 --option pgd.steps=3 --transfer {toys.SPEC} "
        f"--transfer {toys.SPEC.replace(':network', ':linear')}",
        {
            "methods": ["fgsm", "pgd"], "eps": [8 / 255, 2 / 255], "options": {"pgd": {"steps": 3}},
            "transfer": [toys.network(), toys.linear()],
        },
    ),
    "train": (
        "--eps 2/255 --epochs 2 --batch-size 4 --held-out 6",
        {"eps": 2 / 255, "epochs": 2, "batch_size": 4, "held_out": 6},
    ),
    "universal": ("--eps 12/255 --epochs 3", {"eps": 12 / 255, "epochs": 3}),
}  # fmt: skip


@pytest.mark.parametrize("source", ["load_data", "tensors"])
@pytest.mark.parametrize("name", JOBS)
def test_python_and_the_command_write_the_same_results(command, name, source):
    words, arguments = JOBS[name]
    assert command(*words.split(), name=name)[0] == 0
    data = [yoao.load_data("set.npz")] if source == "load_data" else saved_set()
    getattr(yoao, name)(toys.network(), *data, out="python", **arguments)
    inner = "evaluation" * (name == "train")
    assert runs.results(Path("python", inner)) == runs.results(Path("run", inner))
    assert runs.rows(Path("run", inner)) and Path("python/report.html").exists()


def test_python_and_the_command_write_the_same_detections(command):
    objects, size = [{0: 0, 1: 1}, {2: 2}, {1: 0}], torch.tensor([12, 8] * 2)
    scenes = [detectors.scene(own) for own in objects]
    truth = [
        {"boxes": detectors.CORNERS[list(own)] * size, "labels": torch.tensor([*own.values()])}
        for own in objects
    ]
    detectors.write_coco("coco", scenes, truth, list(enumerate(detectors.Quarters.class_names)))
    words = "--annotations", "coco.json", "--eps", "16/255", "--steps", "3"
    assert command(*words, name="detect", model="detectors:Quarters", data="coco")[0] == 0
    stored, held = (
        yoao.detect(detectors.Quarters(), "coco", "coco.json", eps=16 / 255, steps=3, out=out)
        for out in ("python", None)
    )
    assert runs.results("python") == runs.results("run") and len(runs.rows()) == 3
    assert Path("python/detections.csv").read_text() == Path("run/detections.csv").read_text()
    assert (stored.status, stored.map_attacked) == (held.status, held.map_attacked)
    listed = {"model": detectors.Quarters(), "images": scenes, "annotations": truth, "out": "list"}
    assert yoao.detect(**listed).map_clean == held.map_clean
    for change in {"images": scenes[::-1]}, {"annotations": truth[::-1]}:
        with pytest.raises(yoao.InputError, match="is not the same"):
            yoao.detect(**listed | change)


def test_python_goes_on_with_the_commands_folder(command, monkeypatch):
    command()
    monkeypatch.setattr(Runner, "solve", None)
    result = yoao.attack(toys.network(), yoao.load_data("set.npz"), out="run")
    assert result.status == [row["status"] for row in runs.rows()]


class Stream(IterableDataset):
    def __init__(self, x, labels):
        self.pairs = TensorDataset(x, labels)

    def __iter__(self):
        return iter(self.pairs)


FORMS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "a mapped file": lambda x, y: (np.save("x", x.numpy()) or np.load("x.npy", "r"), y),
    "no labels": lambda x, y: (x,),
    "dataset": lambda x, y: (TensorDataset(x, y),),
    "loader": lambda x, y: (DataLoader(TensorDataset(x, y), 7),),
    "loader that drops": lambda x, y: (DataLoader(TensorDataset(x, y), 7, drop_last=True),),
    "loader of a part": lambda x, y: (DataLoader(TensorDataset(x, y), 4, sampler=[9, 4, 7]),),
    "stream": lambda x, y: (Stream(x, y),),
}


def assert_alike(stored, held):
    assert stored.status == held.status and held.success.any()
    torch.testing.assert_close(stored.distance, held.distance.float())
    examples = stored.adversarial[:]
    assert examples.dtype == held.adversarial.dtype
    torch.testing.assert_close(examples[held.success], held.adversarial[held.success])


@pytest.mark.parametrize("grid", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_any_data_gives_with_a_folder_what_it_gives_without(form, grid):
    model, x, labels = labelled(grid=grid)
    stored, held = (yoao.attack(model, *FORMS[form](x, labels), out=out) for out in ("run", None))
    assert_alike(stored, held)
    assert {Path(row["image"]).suffix for row in runs.rows()} - {""} == {".png" if grid else ".npy"}
    assert stored.adversarial[:].isfinite().all()


def flat(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3)).to(dtype)
    return model, 5 * torch.randn(40, 6, dtype=dtype)


ODD_INPUTS = {
    "features": lambda: (*flat(), {"bounds": None}),
    "doubles": lambda: (*flat(torch.float64), {"bounds": None}),
    "double images": lambda: (toys.linear().double(), toys.images(grid=True).double(), {}),
    "half": lambda: (toys.linear(), toys.images().bfloat16(), {}),
    "five channels": lambda: (toys.linear(3, (5, 4, 4)), toys.images(9, (5, 4, 4), grid=True), {}),
    "a coarse grid": lambda: (toys.linear(), toys.images(), {"levels": 17}),
    "mixed": lambda: (toys.linear(), torch.cat([toys.images(grid=True), toys.images()]), {}),
    "a wide range": lambda: (toys.linear(), 2 * toys.images(grid=True) - 1, {"bounds": (-1, 1)}),
    "each its own": lambda: (toys.linear(), toys.images(), {
        "targets": torch.arange(11) % 5, "mask": torch.rand(11, 3, 8, 8) > 0.2,
        "normalize": (torch.zeros(3), np.ones(3)), "seed": np.int64(3),
    }),
}  # fmt: skip


@pytest.mark.parametrize("kind", ODD_INPUTS)
def test_inputs_that_no_image_file_holds(kind):
    torch.manual_seed(0)
    model, x, options = ODD_INPUTS[kind]()
    stored, held = (yoao.attack(model, x, out=out, **options) for out in ("run", None))
    assert_alike(stored, held)
    found = toys.classes(model, stored.adversarial)[stored.success]
    assert found.equal(stored.predicted[stored.success])
    table = yoao.compare(model, x, methods=["once"], out="table", **options)
    assert table["once"].status == held.status


def test_every_job_takes_flat_features():
    torch.manual_seed(0)
    model, x = flat()
    labels, common = toys.classes(model, x), {"bounds": None, "eps": 1.0}
    for out in "run", None:
        evaluation = yoao.evaluate(model, x, labels, effort=0.2, out=out and "a", **common)
        fitted = yoao.universal(model, x, epochs=3, out=out and "b", **common)
        found = evaluation.robust_accuracy, evaluation.accuracy_at(0.5), fitted.fooling_rate
        if out:
            first, perturbation = found, fitted.perturbation
    assert found == first and fitted.perturbation.equal(perturbation) and perturbation.any()
    assert list(fitted.to_pandas()["id"]) == [row["id"] for row in runs.rows("b")]
    assert len(yoao.train(model, x, labels, epochs=2, out="c", **common).history) == 2
    assert all(Path(folder, "report.html").exists() for folder in "abc")


def test_a_shuffled_loader_is_refused_only_where_order_matters():
    model, x, labels = labelled()
    loader = DataLoader(TensorDataset(x, labels), 8, shuffle=True)
    with pytest.raises(yoao.InputError, match="shuffle=False"):
        yoao.attack(model, loader, out="run")
    assert not Path("run").exists()
    stored, held = (
        yoao.train(toys.network(), loader, eps=0.01, epochs=1, batch_size=4, out=out)
        for out in ("run", None)
    )
    assert stored.history[0]["loss"] == held.history[0]["loss"]


class Noisy(TensorDataset):
    def __getitem__(self, row):
        x, label = super().__getitem__(row)
        return x + 0.1 * torch.rand_like(x), label


def test_random_transforms_are_drawn_once_and_the_callers_state_stays():
    model, x, labels = labelled()
    state = torch.get_rng_state()
    first, again = (yoao.attack(model, Noisy(x, labels), out="run") for _ in range(2))
    assert first.adversarial[:].equal(again.adversarial[:]) and state.equal(torch.get_rng_state())


def shifting(by):
    return lambda model, images, labels: images + by


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a | {"images": a["images"].flip(0)},
        lambda a: a | {"labels": a["labels"].flip(0)},
        lambda a: a | {"targets": a["targets"].flip(0)},
        lambda a: a | {"model": toys.network(1)},
        lambda a: a | {"method": shifting(0.2)},
    ],
)
def test_another_run_is_refused_until_overwrite(change):
    model, x, labels = labelled()
    first = {"model": model, "images": x, "labels": labels, "targets": (labels + 1) % 5}
    first |= {"method": shifting(0.1), "out": "run"}
    yoao.attack(**first)
    yoao.attack(**first | {"method": shifting(0.1)})
    before = Path("run/run.json").read_text()
    with pytest.raises(yoao.InputError, match=r"another run.*overwrite=True"):
        yoao.attack(**change(first))
    assert Path("run/run.json").read_text() == before
    yoao.attack(**change(first), overwrite=True)
    assert Path("run/run.json").read_text() != before


KILLED = """
import os, signal, toys, yoao
from yoao.runs.chunks import ChunkRun
store = ChunkRun._store
def dying(run, outcome, *others):
    if outcome.samples.start:
        os.kill(os.getpid(), signal.SIGKILL)
    store(run, outcome, *others)
ChunkRun._store = dying
yoao.attack(toys.network(), toys.images(1100, grid=True), method="pgd", steps=2, out="killed")
"""


def test_a_killed_call_goes_on_from_its_folder(monkeypatch):
    assert in_processes(KILLED)[0].returncode == -9
    assert [path.name for path in Path("killed/pools").iterdir()] == ["0.json"]
    solve, starts = Runner.solve, []
    monkeypatch.setattr(Runner, "solve", lambda r, s: starts.append(s.start) or solve(r, s))
    for out in "killed", "whole":
        yoao.attack(toys.network(), toys.images(1100, grid=True), method="pgd", steps=2, out=out)
    assert starts == [512, 1024, 0, 512, 1024] and runs.results("killed") == runs.results("whole")


def test_interrupted_training_goes_on_with_the_same_model_object(monkeypatch):
    (model, x, labels), whole = labelled(40), toys.network()
    arguments = {"eps": 0.01, "epochs": 3, "batch_size": 8}
    yoao.train(whole, x, labels, **arguments)
    end, epochs = Trainer._end_epoch, []

    def interrupted(trainer):
        epochs.append(len(trainer.record.history))
        if len(epochs) == 2:
            raise KeyboardInterrupt
        end(trainer)

    monkeypatch.setattr(Trainer, "_end_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        yoao.train(model, x, labels, out="run", **arguments)
    yoao.train(model, x, labels, out="run", **arguments)
    yoao.train(fresh := toys.network(), x, labels, out="run", **arguments)
    assert epochs == [0, 1, 1, 2]
    for other in model, fresh:
        torch.testing.assert_close(other.state_dict(), whole.state_dict())


def test_training_is_judged_on_given_test_data():
    model, x, labels = labelled(40)
    done = yoao.train(model, x[:30], labels[:30], eps=0.01, epochs=1, test=(x[30:], labels[30:]))
    assert done.evaluation.result.label.equal(labels[30:])
    with pytest.raises(yoao.InputError, match="also in the training data"):
        yoao.train(model, x, labels, eps=0.01, epochs=1, test=TensorDataset(x[30:], labels[30:]))


def test_a_given_perturbation_is_only_scored():
    model, x, _ = labelled(grid=True)
    v = torch.full((3, 8, 8), 40 / 255)
    changed = toys.classes(model, x + v) != toys.classes(model, x)
    scored = yoao.universal(model, x, perturbation=v)
    assert scored.count == 20 and scored.fooling_rate == changed.sum().item() / 20 > 0


@pytest.mark.parametrize("out", [None, "run"])
def test_a_comparison_has_a_cell_for_each_method_and_budget(out):
    (model, x, labels), others = labelled(grid=True), [toys.network(), toys.network(1)]
    budgets, methods = [2 / 255, 8 / 255], ["fgsm", "pgd"]
    table = yoao.compare(model, x, labels, methods=methods, eps=budgets, transfer=others, out=out)
    assert [(c["eps"], c["method"]) for c in table.lines] == [
        (e, m) for e in budgets for m in methods
    ]
    for line, result in zip(table.lines, table.results.values(), strict=True):
        whole = {"early_stop": False} if line["method"] == "pgd" else {}
        alone = yoao.attack(model, x, labels, method=line["method"], eps=line["eps"], **whole)
        assert_alike(result, alone)
        for key, other in zip(("transfer_rate", "transfer_2_rate"), others, strict=True):
            counts = (toys.classes(other, x) == labels) & (alone.clean_class == labels)
            fooled = (toys.classes(other, alone.adversarial) != labels) & alone.success
            assert line[key] == pytest.approx(fooled[counts].float().mean().item())
    one = yoao.compare(model, x, labels, methods="fgsm", eps="2/255", transfer=others[0])
    assert one.lines[0]["transfer_rate"] == table.lines[0]["transfer_rate"]


def test_report_rebuilds_a_page_and_compares_runs():
    model, x, _ = labelled()
    yoao.attack(model, x, out="a")
    yoao.attack(toys.network(1), TensorDataset(x), out="b")
    Path("a/report.html").unlink()
    assert yoao.report("a") == Path("a/report.html") and Path("a/report.html").exists()
    assert "against run 2" in yoao.report("a", Path("b"), out="both.html").read_text()
    assert json.loads(Path("a/run.json").read_text())["arguments"] == []
    with pytest.raises(yoao.InputError, match="not a run folder"):
        yoao.report("a", "c")


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_goes_back_to_its_device(monkeypatch, fails):
    """The CPU stands for the job's device, and the model claims to come from another."""
    (model, x, labels), home, moves = labelled(), torch.device("cpu", 1), []
    monkeypatch.setattr(devices, "devices_of", lambda model: {home})
    monkeypatch.setattr(nn.Sequential, "to", lambda model, device: moves.append(device) or model)
    with pytest.raises(yoao.InputError) if fails else torch.no_grad():
        yoao.attack(model, x, labels + 9 * fails, device="cpu")
    assert moves == [torch.device("cpu"), home]


@pytest.mark.parametrize(
    "arguments", [{"device": "meta"}, {"device": "gpu"}, {"out": 3}, {"out": ""}]
)
def test_a_bad_device_or_folder_is_refused(arguments):
    with pytest.raises(yoao.InputError, match=r"cannot be used|path of a folder"):
        yoao.attack(*labelled(), **arguments)


STREAMED = """
import resource, torch, toys, yoao
class Endless(torch.utils.data.Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, row): return toys.images(1, (3, 128, 128), seed=row)[0]
model = toys.linear(shape=(3, 128, 128))
for count in 512, 2560:
    result = yoao.attack(model, Endless(count), method="fgsm", eps=0.02, out=f"run{count}")
    assert result.success_rate > 0.9 and result.adversarial[count - 1].shape == (3, 128, 128)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss counts kilobytes only there")
def test_memory_does_not_grow_with_streamed_data():
    (process,) = in_processes(STREAMED)
    few, many = map(int, process.stdout.split())
    # The further inputs are 400 MB, and their examples as much again.
    assert many - few < 150_000, process.stderr


LIGHT = """
import sys, toys, yoao
model, x = toys.network(), toys.images(20)
yoao.attack(model, x), yoao.evaluate(model, x, eps=0.01, effort=0.1)
yoao.compare(model, x, methods=["fgsm"]), yoao.universal(model, x, eps=0.1, epochs=1)
print({"matplotlib", "jinja2", "pandas"} & set(sys.modules))
"""
HELP = "import sys; from yoao.cli.app import app; print({'torch'} & set(sys.modules))"


def test_calls_without_a_folder_and_the_help_import_nothing_heavy():
    assert [process.stdout for process in in_processes(LIGHT, HELP)] == ["set()\n"] * 2


@pytest.mark.parametrize("folder", ["evaluate", "train/evaluation"])
def test_an_evaluation_of_the_first_release_opens_with_a_doubt(folder):
    path = Path(__file__).parent / "stored/1" / folder
    evaluation = yoao.load_run(path)
    assert evaluation.robust_accuracy == runs.summary(path)["robust_accuracy"]
    assert not evaluation.reliable and "earlier search" in evaluation.verdict
