"""Results as tables, plots, pages and folders, against the linear toy's exact answers."""

import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import detectors
import toys
import yoao
from runs import rows, summary
from yoao.core.diagnostics import Diagnostics
from yoao.store.results import as_text, parsed
from yoao.store.run_folder import RunFolder

STORED = Path(__file__).parent / "stored/1"
MODEL, IMAGES = toys.linear(), toys.images(20, grid=True)
LABELS = toys.classes(MODEL, IMAGES)
LABELS[:2] = (LABELS[:2] + 1) % 5


def exact_linf():
    """Of the 18 inputs that the model gets right."""
    weight, logits, labels = MODEL[1].weight.detach(), MODEL(IMAGES[2:]).detach(), LABELS[2:]
    gaps = logits.gather(1, labels[:, None]) - logits
    return (gaps / (weight[labels, None] - weight).abs().sum(2)).nan_to_num(torch.inf).amin(1)


def lines_of(figure):
    """The points of each line that joins them."""
    drawn = figure.axes[-1].lines
    return [line.get_xydata() for line in drawn if line.get_linestyle() != "None"]


@pytest.fixture(scope="module")
def result():
    return yoao.attack(MODEL, IMAGES, LABELS, method="tight", norm="linf", eps=2 / 255)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_success_rate_is_among_the_attacked(result):
    broken = int((exact_linf() < 2 / 255).sum())
    assert 2 < broken < 16 and result.success_rate == broken / 18
    assert result[result.success].success_rate == 1 and result[:2].success_rate is None
    assert (result.norm, result.eps, result.levels) == ("linf", 2 / 255, 256)


@pytest.mark.parametrize(
    "index", [3, -1, slice(2, 9, 3), [5, 1, 5], [], LABELS == 2, (LABELS == 2).numpy(), np.int64(4)]
)
def test_an_index_picks_rows(result, index):
    places, part = torch.arange(20)[index].reshape(-1), result[index]
    assert type(part) is yoao.Result and part.status == [result.status[p] for p in places]
    assert part.adversarial.equal(result.adversarial[places])
    assert part.to_pandas()["id"].tolist() == [str(place) for place in places.tolist()]
    assert "attacked inputs" in part._repr_html_() and isinstance(part.plot(), Figure)


def test_a_bad_index_is_refused(result):
    with pytest.raises(IndexError):
        result[20]
    for index in torch.ones(3, dtype=torch.bool), 0.5, "status", (1, 2):
        with pytest.raises(yoao.InputError, match="give an integer"):
            result[index]


def test_the_table_holds_numbers(result):
    table = result.to_pandas()
    assert table["distance"].tolist() == result.distance.tolist()
    assert table["predicted"].tolist() == toys.classes(MODEL, result.adversarial).tolist()
    assert table["l2"].isna().tolist() == (~result.success).tolist()
    l2 = (result.adversarial - IMAGES).flatten(1).norm(dim=1)[result.success]
    assert table["l2"].mean() == pytest.approx(float(l2.mean()))


@pytest.mark.parametrize(
    ("shape", "scale", "bounds", "dtype"),
    [
        ((3, 8, 8), 1, (0, 1), torch.float32),
        ((1, 8, 8), 255, (0, 255), torch.float32),
        ((3, 8, 8), 1, (0, 1), torch.float64),
        ((2, 8, 8), 1, (0, 1), torch.float32),
        ((3, 8, 8), 7, None, torch.float32),
        ((30,), 7, None, torch.float32),
    ],
)
def test_what_is_saved_comes_back(shape, scale, bounds, dtype):
    model = toys.linear(shape=shape).to(dtype)
    inputs = scale * toys.images(6, shape, grid=True).to(dtype)
    found = yoao.attack(model, inputs, bounds=bounds)
    found.save("run")
    again = yoao.load_run("run")
    assert type(again) is yoao.Result and again.status == found.status and found.success.any()
    assert (again.norm, again.eps, again.levels) == (found.norm, found.eps, found.levels)
    examples = again.adversarial[again.success]
    torch.testing.assert_close(examples, found.adversarial[found.success], rtol=2e-7, atol=0)
    assert (model(examples).argmax(1) != again.label[again.success]).all()
    pictured = len(shape) == 3 and shape[0] != 2
    for page in Path("run/report.html").read_text(encoding="utf-8"), found._repr_html_():
        assert ('alt="Adversarial"' in page) == pictured
    assert found.plot()._repr_png_().startswith(b"\x89PNG")


def test_saving_writes_what_a_job_writes(result):
    result.save("saved")
    yoao.attack(MODEL, IMAGES, LABELS, method="tight", norm="linf", eps=2 / 255, out="run")
    assert rows("saved") == rows("run")


def test_examples_are_read_only_when_indexed(result, monkeypatch):
    result.save("run")
    read, load = [], RunFolder.load_image
    monkeypatch.setattr(RunFolder, "load_image", lambda *a: read.append(a[1]) or load(*a))
    fooled = (again := yoao.load_run("run"))[again.success]
    assert len(read) == 1 and fooled.adversarial.shape == result[result.success].adversarial.shape
    assert fooled.adversarial[-1].equal(result.adversarial[result.success][-1]) and len(read) == 2
    assert MODEL(fooled.adversarial).argmax(1).equal(fooled.predicted)
    assert again.adversarial[0].isnan().all()
    assert (2 * fooled.adversarial - fooled.adversarial == fooled.adversarial).all()
    whole = yoao.load_run("run", inputs=lambda places: IMAGES[places])
    assert pickle.loads(pickle.dumps(whole)).status == result.status
    assert whole.in_memory().adversarial[~result.success].equal(IMAGES[~result.success])


def test_saving_loses_nothing(result):
    Path("mine/images").mkdir(parents=True)
    with pytest.raises(yoao.InputError, match="no part of a run"):
        result.save("mine")
    with pytest.raises(yoao.InputError, match="nothing to save"):
        result[[]].save("run")
    result.save("run")
    with pytest.raises(yoao.InputError, match="overwrite=True"):
        result[:5].save("run")
    again = yoao.load_run("run")
    with pytest.raises(yoao.InputError, match="another folder"):
        again[:5].save("run", overwrite=True)
    assert len(rows()) == 20
    result[result.success][:2].save("run", overwrite=True)
    assert summary()["count"] == len(rows()) == len([*Path("run/images").rglob("*.png")]) == 2
    with pytest.raises(yoao.InputError, match="replaced"):
        again.adversarial[again.success]


def test_saved_runs_are_ranked_only_on_the_same_inputs(command):
    for name, inputs in ("a", IMAGES), ("b", IMAGES), ("c", IMAGES + 1e-2):
        yoao.attack(MODEL, inputs, LABELS, levels=None).save(name)
    yoao.attack(MODEL, IMAGES, LABELS, levels=None, out="d")
    with pytest.raises(yoao.InputError, match=r"holds another run \(the data is not the same"):
        yoao.attack(MODEL, IMAGES, LABELS, levels=None, out="a")
    assert command("a", "d", name="report")[0] == 0
    assert "different inputs" in command("c", "d", name="report")[1]
    assert command("a", "b", name="report")[0] == 0
    assert "of its attack" in Path("a/comparison.html").read_text(encoding="utf-8")
    assert "different inputs" in command("a", "c", name="report")[1]


def test_a_result_can_be_pickled(result):
    again = pickle.loads(stored := pickle.dumps(result))
    assert again._repr_html_() == result._repr_html_() and len(stored) < 4 * IMAGES.nbytes


def test_names_stay_text():
    model = toys.linear()
    model.class_names = [f"<script>$\\nosuch{{{number}$" for number in range(5)]
    found = yoao.attack(model, IMAGES)
    page = found._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "<body" not in page
    assert found.plot()._repr_png_()


def test_an_evaluation_draws_only_what_is_tight():
    budgets = [1 / 255, 4 / 255]
    report, exact = yoao.evaluate(MODEL, IMAGES, LABELS, eps=budgets), exact_linf()
    assert (report.norm, report.eps, report.levels) == ("linf", 4 / 255, None)
    figure = report.plot()
    assert not lines_of(figure)
    points = [[eps, 100 * int((exact > eps).sum()) / 20] for eps in (0, *budgets)]
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), points)
    whole = yoao.evaluate(MODEL, IMAGES, LABELS)
    whole.save("whole")
    for figure in report.plot(curve=True), whole.plot(), yoao.load_run("whole").plot():
        ((x, y),) = (line.T for line in lines_of(figure))
        low, high = (5 * (exact.numpy() > s * x[:, None]).sum(1) for s in (1.001, 0.95))
        assert (low <= y).all() and (y <= high).all()
    report.save("run")
    again = yoao.load_run("run")
    assert type(again) is yoao.Evaluation and again.budgets == report.budgets
    assert again.checks == report.checks and again.result.status == report.result.status
    assert again.result[again.result.success].adversarial[:].mul(255).frac().abs().max() < 1e-4
    assert report.result.to_pandas()["distance"].tolist() == report.result.distance.tolist()
    for ask in lambda: again.plot(curve=True), lambda: again.accuracy_at(2 / 255):
        with pytest.raises(yoao.InputError, match="leave eps out"):
            ask()


@pytest.mark.filterwarnings("ignore::yoao.AttackWarning")
@pytest.mark.parametrize(
    ("floor", "accept", "said"),
    [
        (0.05, [], "Failed on a doubt, not on the figure: .*No gradient at all"),
        (0.05, ["No gradient at all"], "Passed: .* Accepted doubts: No gradient at all"),
        (0.95, [], "Failed on the figure"),
    ],
)
def test_the_page_says_why_a_gate_failed(floor, accept, said):
    gate = {"fail_under": floor, "accept": accept}
    report = yoao.evaluate(toys.in_numpy(MODEL), IMAGES, LABELS, eps=1 / 255, effort=0.1, **gate)
    assert re.search(said, report._repr_html_())


def test_a_detection_is_indexed_and_saved():
    images = [detectors.scene({0: 1}), detectors.scene({}), detectors.scene({1: 0, 3: 2}, 12, 16)]
    found = yoao.detect(detectors.Quarters(), images, goal="vanish", eps=40 / 255)
    assert (found.success_rate, found.norm, found.eps) == (1, "linf", 40 / 255)
    assert found.to_pandas()["objects"].tolist() == [1, 0, 2]
    assert (found[2].objects, found[2].map_clean, found[1:].status[0]) == (2, None, "no_objects")
    assert [len(axes.patches) for axes in found.plot().axes] == [1, 0, 2, 0]
    found.save("run")
    again = yoao.load_run("run")
    assert (again.status, again.map_clean) == (found.status, found.map_clean)
    assert again.adversarial[2].equal(found.adversarial[2])
    torch.testing.assert_close(again.before, found.before)


def test_a_comparison_has_a_row_for_each_cell():
    budgets = [1 / 255, 3 / 255]
    table = yoao.compare(MODEL, IMAGES, LABELS, methods=["fgsm", "tight"], norm="linf", eps=budgets)
    table.save("run")
    exact = [int((exact_linf() < eps).sum()) / 18 for eps in budgets]
    for shown in table, yoao.load_run("run"):
        rates = shown.to_pandas().query("method == 'tight'").sort_values("eps")
        assert rates["success_rate"].tolist() == exact
        assert [part.success_rate for part in shown] == [n["success_rate"] for n in shown.lines]
        assert len(lines_of(shown.plot())) == 2 and "cannot be ranked" not in shown._repr_html_()
    for row in rows():
        assert Path("run", row["image"]).is_file() == (row["status"] == "fooled")
    links = re.findall('href="(.*?)"', Path("run/report.html").read_text(encoding="utf-8"))
    assert len(links) == 4 and all(Path("run", link.replace("%40", "@")).exists() for link in links)


def test_a_perturbation_and_a_training_are_saved():
    fitted = yoao.universal(MODEL, IMAGES, eps=8 / 255, epochs=1)
    again = yoao.load_run(fitted.save("universal"))
    assert again.apply(IMAGES).equal(fitted.apply(IMAGES)) and repr(again) == repr(fitted)
    assert (again.norm, again.eps) == ("linf", 8 / 255)
    done = yoao.train(toys.linear(), IMAGES, LABELS, eps=1 / 255, epochs=2)
    again = yoao.load_run(done.save("train"))
    assert again.history == done.history and again.evaluation.verdict == done.evaluation.verdict
    assert done.to_pandas()["epoch"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "kind", "table"),
    [
        ("attack", "Result", "results.csv"),
        ("evaluate", "Evaluation", "results.csv"),
        ("detect", "Detection", "results.csv"),
        ("universal", "Universal", "results.csv"),
        ("compare", "Comparison", "compare.csv"),
        ("train", "Training", "history.csv"),
        ("reproduce", "Reproduction", "table1.csv"),
    ],
)
def test_a_released_folder_opens_and_is_copied_whole(name, kind, table):
    import pandas

    opened = yoao.load_run(STORED / name)
    assert type(opened).__name__ == kind and "data:image/png" in opened._repr_html_()
    assert opened.plot()._repr_png_()
    numbers = pandas.read_csv(STORED / name / table).select_dtypes("number").dropna(axis=1)
    ours = opened.to_pandas()[numbers.columns].astype(float)
    assert len(numbers.columns) > 3 and np.allclose(ours, numbers)
    opened.save("copy")
    for file in filter(Path.is_file, (STORED / name).rglob("*")):
        copied = Path("copy", file.relative_to(STORED / name)).read_bytes()
        assert copied == file.read_bytes() or (name, file.name) == ("reproduce", "run.json")


@pytest.mark.parametrize("name", ["attack", "evaluate", "detect"])
def test_a_record_is_written_as_it_was_read(name):
    assert [as_text(parsed(row)) for row in rows(STORED / name)] == rows(STORED / name)


def test_what_is_no_whole_run_is_refused():
    shutil.copytree(STORED / "attack", "run")
    Path("run/results.csv").write_text("id,label\n0,1\n")
    for path, said in (
        (".", "not a run"),
        (STORED / "attack-stopped", "not finished"),
        ("run", "damaged"),
    ):
        with pytest.raises(yoao.InputError, match=said):
            yoao.load_run(path)


def test_a_misspelt_count_is_an_error():
    assert Diagnostics()["failed/masked@0.1"] == Diagnostics()["labelled"] == 0
    for key in "labeled", "failed/maskd", "faild/masked":
        with pytest.raises(KeyError):
            Diagnostics()[key]


def test_an_attack_imports_nothing_that_only_shows_it():
    program = (
        "import sys, torch, yoao; yoao.attack(torch.nn.Linear(4, 3), torch.rand(2, 4)); "
        "sys.exit(' '.join({'matplotlib', 'jinja2', 'pandas'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
