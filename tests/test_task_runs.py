"""A task's figures through run folders, resuming, the cache, comparisons and the command."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_pil_image

import runs
import toys
import yoao
from yoao.attacks.runner import Runner
from yoao.evaluation.evaluator import Evaluator
from yoao.store import cache
from yoao.tasks import Custom, Multilabel, Regression

LINEAR = toys.SPEC.replace(":network", ":linear")
NAMES = ["<b>cat", "dog", "sea lion", "owl", "ant"]


@dataclass(frozen=True)
class Pictured(Regression):
    def pictures(self, goal, x, example, clean, final):
        return {"<i>inverse": 1 - example}


@pytest.fixture
def small_chunks(monkeypatch):
    for kind in Runner, Evaluator:
        monkeypatch.setattr(kind, "chunk_size", lambda self, entries: 8)


@pytest.mark.parametrize("job", [yoao.attack, yoao.evaluate])
def test_a_stopped_run_goes_on_to_the_same_figures(tmp_path, small_chunks, monkeypatch, job):
    model, x = toys.linear(), toys.images(20, grid=True)
    y = model(x).detach() + 0.05 * torch.randn(20, 5)
    settings = {"task": Pictured(0.1), "norm": "linf", "eps": 2 / 255}
    whole = job(model, x, y, **settings)
    build = Runner.build_problem

    def stopping(runner, samples):
        if samples.start:
            raise KeyboardInterrupt
        return build(runner, samples)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "build_problem", stopping)
        job(model, x, y, **settings, out=tmp_path / "run")
    job(model, x, y, **settings, out=tmp_path / "run")
    for folder in tmp_path / "run", whole.save(tmp_path / "saved"):
        stored = yoao.load_run(folder)
        assert stored.metrics == pytest.approx(whole.metrics)
        assert stored.clean_metrics["mae"] == pytest.approx(
            float((model(x).detach() - y).abs().mean())
        )
        assert list(stored.to_pandas().error) == pytest.approx(list(whole.to_pandas().error))
        page = (folder / "report.html").read_text()
        assert "RMSE" in page and page.count('alt="&lt;i&gt;inverse"') == page.count("<h3>") > 0


def test_a_run_is_held_to_its_task_and_truth(tmp_path):
    model, x, y = toys.linear(), toys.images(4), torch.full((4,), -1.0)
    first = {"labels": y, "task": Custom(lambda output, floor: output[:, 0] - floor)}
    yoao.attack(model, x, **first, out=tmp_path)
    yoao.attack(model, x, **first, out=tmp_path)
    for change, cause in [
        ({"labels": y / 2}, "data is not the same"),
        ({"task": Custom(lambda output, floor: output[:, 1] - floor)}, "task is not the same"),
        ({"task": Regression(9), "labels": None}, "name was custom"),
    ]:
        with pytest.raises(yoao.InputError, match=cause):
            yoao.attack(model, x, **first | change, out=tmp_path)


@pytest.mark.parametrize("method", ["once", "deepfool"])
def test_the_cache_keeps_tasks_and_truths_apart(tmp_path, monkeypatch, method):
    monkeypatch.setattr(cache, "SECONDS_PER_ENTRY", -1)  # so that all is worth storing
    model, x = toys.linear(), toys.images()
    z = model(x).detach()
    cases = [(None, None), (Multilabel(), None), (Regression(0.1), z + 0.05)]
    for task, truth in [*cases, (Regression(0.1), z - 0.05), (Regression([9, 9, 0.1, 9, 9]), z)]:
        plain = yoao.attack(model, x, truth, task=task, method=method)
        first, second = (
            yoao.attack(model, x, truth, task=task, method=method, cache=tmp_path) for _ in "12"
        )
        assert torch.equal(first.distance, plain.distance)
        assert torch.equal(second.distance, plain.distance)
        assert second.backwards.sum() < plain.backwards.sum()


def test_a_comparison_has_the_metrics_and_judges_transfer_by_the_task():
    model, x = toys.linear(), toys.images(grid=True)
    other = toys.linear(seed=1)
    table = yoao.compare(
        model, x, task=Multilabel(), methods=["fgsm", "tight"], norm="linf", transfer=other
    )
    for line, result in zip(table.lines, table.results.values(), strict=True):
        moved = ((other(result.adversarial) > 0) != (other(x) > 0)).any(1)
        assert line["transfer_rate"] == pytest.approx(float(moved.float().mean()))
        right = (model(result.adversarial) > 0) == (model(x) > 0)
        assert line["attacked_tag_accuracy"] == pytest.approx(float(right.float().mean()))
    assert "Tag accuracy" in table._repr_html_()


@pytest.fixture
def photos(command):
    """Six of them, and the tags that the model gives them."""
    x = toys.images(6, grid=True)
    Path("photos").mkdir()
    for row, image in enumerate(x):
        to_pil_image((255 * image).round().byte()).save(f"photos/im{row}.png")
    Path("net.py").write_text(
        f"import toys\ndef build():\n    model = toys.linear()\n    model.class_names = {NAMES}\n"
        "    return model\ndef first(output, extra):\n    return output[:, 0] - extra[:, 0] + 0.1"
    )
    return (toys.linear()(x) > 0).int().tolist()


@pytest.mark.parametrize("form", ["columns", "names", "indices"])
def test_tags_come_from_a_table_in_any_usual_form(command, photos, form):
    def cells(tags):
        on = [k for k in range(5) if tags[k]]
        return {
            "columns": ",".join(map(str, tags[::-1])),
            "names": "|".join(NAMES[k] for k in on),
            "indices": " ".join(map(str, on)),
        }[form]

    header = ",".join(NAMES[::-1]) if form == "columns" else "tags"
    lines = [f"im{row},{cells(tags)}" for row, tags in enumerate(photos)]
    Path("tags.csv").write_text("\n".join([f"image,{header}", *lines[::-1]]))
    words = "--labels", "tags.csv", "--task", "multilabel"
    assert command(*words, model="net.py:build", data="photos")[0] == 0
    assert runs.summary()["clean_metrics"]["exact_match"] == 1 and runs.summary()["fooled"] == 6
    assert "<b>cat" not in (page := Path("run/report.html").read_text()) and "&lt;b&gt;cat" in page


def test_loaded_data_keeps_its_task_and_whole_labels_stay_indices(photos):
    Path("extra.csv").write_text("file,label\n" + "\n".join(f"im{n},{n % 5}" for n in range(6)))
    task = Custom(lambda output, place: output.gather(1, place[:, None]) + 0.5)
    model = toys.linear()
    result = yoao.attack(model, yoao.load_data("photos", labels="extra.csv", task=task))
    assert (model(result.adversarial)[range(6), [0, 1, 2, 3, 4, 0]] < -0.5).all()


def test_the_command_takes_settings_targets_and_code(command, photos):
    tags = "--task", "multilabel", "--task-option", "threshold=0.7", "--targets", "dog,-owl"
    assert command(*tags, model="net.py:build", data="photos")[0] == 0
    found = toys.linear()(yoao.load_run("run").adversarial[:]).sigmoid()
    assert (found[:, 1] > 0.7).all() and (found[:, 3] < 0.7).all()
    margin = "--task", "custom", "--task-option", "margin=net.py:first"
    assert command(*margin, model="net.py:build", data="photos", out="own")[0] == 0
    assert runs.summary("own")["clean_metrics"]["margin"] == pytest.approx(0.1)
    for words, cause in {
        "--task nothing": "no task 'nothing'",
        "--task regression": "needs its tolerance",
        "--task regression --task-option tolerance=x": "tolerance must be",
        "--task multilabel --task-option cut=1": "no setting 'cut'",
        "--task-option tolerance=1": "needs a --task",
        "--task net.py:first": "no subclass",
    }.items():
        status, printed = command(*words.split(), out="bad")
        assert status == 2 and cause in printed


def test_arrays_of_tags_show_their_task_and_can_gate(command):
    x = toys.images(12, grid=True)
    tags = (toys.linear()(x) > 0).numpy()
    np.savez("tags.npz", images=(255 * x).round().byte(), labels=tags)
    words = "--eps", "8/255", "--fail-under", "0.5"
    status, printed = command(*words, model=LINEAR, data="tags.npz", name="evaluate")
    assert status == 1 and "Tag accuracy" in printed and runs.summary()["clean_accuracy"] == 1
