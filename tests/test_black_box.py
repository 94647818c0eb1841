"""Models that are only queried: what they are asked, how often, and what is found."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import toys
import yoao
from runs import rows, summary
from service import export
from yoao.attacks import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:.*only queried")
ASKING = [name for name, method in METHODS.items() if method.needs != "gradients"]
PHOTO = 3, 16, 16


class Service:
    """A model behind a counter. It takes only 8-bit images, and may go down after some."""

    def __init__(self, model, labels=True, lasts=None):
        self.model, self.labels, self.lasts, self.asked = model, labels, lasts, 0

    def __call__(self, images):
        if self.lasts is not None and self.asked + len(images) > self.lasts:
            raise ConnectionError("down")
        assert not images.requires_grad
        assert torch.equal((255 * images).round().clamp(0, 255) / 255, images)
        self.asked += len(images)
        with torch.no_grad():
            scores = self.model(images)
        return (scores.argmax(1) if self.labels else scores).numpy()


def relative(model, noise):
    """A linear model whose weights are the model's, and so much noise."""
    other = toys.linear(model[1].out_features, (model[1].in_features,), seed=7)
    for ours, theirs in zip(other.parameters(), model.parameters(), strict=True):
        ours.data = theirs.data + noise * ours.data
    return other


def budget(method):
    """So small that some input uses all its queries."""
    if method == "pixle":
        return {"shortest": 1, "longest": 1, "steps": 1, "tries": 100}
    return {"eps": 2 / 255} if any(METHODS[method].norms.values()) else {}


@pytest.mark.parametrize("method", ASKING)
@pytest.mark.parametrize("queries", [3, 45])
def test_the_cap_holds_and_equals_an_outside_count(method, queries, tmp_path):
    model, x = toys.linear(shape=PHOTO), toys.images(12, PHOTO, grid=True)
    x[:, :, :4] = x[:, :, :4].round()  # at the ends of the range
    labels = toys.classes(model, x)
    labels[5] += 1
    for out in None, tmp_path / "run":
        service = Service(model, METHODS[method].needs == "labels")
        with pytest.warns() if queries == 3 and service.labels else torch.no_grad():
            result = yoao.attack(
                service, x, labels % 5, method=method, queries=queries, out=out, **budget(method)
            )
        assert queries - 2 <= result.forwards.max() <= queries
        assert result.forwards.sum() == service.asked
        fooled = toys.classes(model, result.adversarial) != result.label
        assert fooled[result.success].all()


@pytest.mark.parametrize("method", ["transfer", "difgsm", "tifgsm"])
def test_a_transfer_asks_only_for_two_verdicts(method, tmp_path):
    model, x = toys.linear(), toys.images(12, grid=True)
    service, substitutes = Service(model), [relative(model, 1), relative(model, 2)]
    result = yoao.attack(service, x, method=method, substitute=substitutes, steps=6, out=tmp_path)
    assert result.forwards.tolist() == [2] * 12 and service.asked == 24
    assert result.backwards.tolist() == [12] * 12 and result.success.any()
    assert result.confidence.isnan().all()
    with pytest.raises(yoao.InputError, match="substitute"):
        yoao.attack(service, x, method=method, substitute=substitutes[:1], steps=6, out=tmp_path)


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("targeted", [False, True])
def test_labels_alone_lead_to_the_closed_form_on_flat_inputs(norm, targeted):
    model, x = toys.linear(classes=2 if targeted else 4, shape=(20,)), toys.images(16, (20,))
    targets = 1 - toys.classes(model, x) if targeted else None
    result = yoao.attack(
        lambda u: toys.classes(model, u), x, method="decision", norm=norm, targets=targets,
        queries=500, bounds=None,
    )  # fmt: skip
    ratio = result.distance / toys.exact_distance(model, x, norm)
    assert ratio.min() > 0.999 and ratio.median() < 1.05


def test_a_good_substitute_saves_queries_and_a_useless_one_is_left():
    model, x = toys.linear(classes=2), toys.images(16)

    def ratio(method="decision", **options):
        result = yoao.attack(lambda u: toys.classes(model, u), x, method=method, **options)
        return float((result.distance / toys.exact_distance(model, x, "l2")).median())

    assert ratio(queries=30, substitute=relative(model, 0.5)) < 1.3 < 3 < ratio(queries=30)
    alone = ratio(queries=400)
    assert ratio(queries=400, substitute=toys.linear(classes=2, seed=3)) < 1.15 * alone < 1.15 * 1.5
    assert alone < ratio("hopskipjump", queries=400) < 3


def test_the_frequencies_that_a_model_feels_are_found():
    """White noise would need several times the queries."""
    model, x = toys.linear(classes=2, shape=(3, 32, 32)), toys.images(8, (3, 32, 32))
    coarse = nn.functional.interpolate(torch.randn(2, 1, 6, 6), (32, 32), mode="bicubic")
    model[1].weight.data = (coarse * torch.tensor([1, -2, 1]).view(3, 1, 1)).flatten(1)
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    result = yoao.attack(lambda u: toys.classes(model, u), x, method="decision", queries=300)
    assert (result.distance / toys.exact_distance(model, x, "l2")).median() < 2


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_scores_reach_a_budget_near_the_least_on_flat_inputs(norm):
    model, x = toys.linear(classes=2, shape=(40,)), toys.images(20, (40,))
    exact = toys.exact_distance(model, x, norm)
    eps = float(exact.median())
    result = yoao.attack(toys.in_numpy(model), x, method="score", norm=norm, eps=eps, queries=300)
    assert result.success[exact < 0.9 * eps].all() and not result.success[exact > eps].any()


def test_whole_and_fixed_features_are_valid_in_every_query(tmp_path):
    torch.manual_seed(0)
    x = torch.stack([torch.randint(50, (20,)), 1000 * torch.rand(20), torch.rand(20)], 1)
    seen = []

    def rule(u):
        seen.extend(u.clone())
        return (u[:, 0] / 50 + u[:, 1] / 1000 + u[:, 2] > 1.5).numpy()

    options = {"bounds": ([0, 0, 0], [50, 1000, 1]), "whole": [0], "fixed": [2], "out": tmp_path}
    result = yoao.attack(rule, x, method="decision", queries=120, **options)
    asked = torch.stack(seen)
    assert len(asked) == result.forwards.sum() and result.success.all()
    assert torch.equal(asked[:, 0], asked[:, 0].round()) and torch.isin(asked[:, 2], x[:, 2]).all()
    exact = (x[:, 0] / 50 + x[:, 1] / 1000 + x[:, 2] - 1.5).abs() / 2**0.5
    assert (result.distance / exact).median() < 1.1


def test_a_budget_stops_the_search_and_the_report_plots_the_queries(tmp_path):
    model, x = toys.linear(), toys.images(12, grid=True)
    result = yoao.attack(Service(model), x, method="decision", norm="l2", eps=0.5, queries=300)
    assert result.success.all() and result.forwards.float().mean() < 100
    yoao.attack(Service(model), x, method="decision", queries=100, out=tmp_path)
    table, page = summary(tmp_path)["by_queries"], (tmp_path / "report.html").read_text()
    medians = [row["median_distance"] for row in table if row["median_distance"]]
    assert medians == sorted(medians, reverse=True) and medians[0] > 2 * medians[-1]
    assert medians[-1] == pytest.approx(summary(tmp_path)["median_distance"])
    assert table[0] == {"queries": 1, "success_rate": 0, "median_distance": None}
    assert "Against queries" in page and "nan%" not in page


def test_a_run_that_the_model_stops_goes_on_without_asking_again(tmp_path):
    model, x = toys.linear(), toys.images(12, grid=True)
    whole = yoao.attack(Service(model), x, method="decision", queries=60)
    service = Service(model, lasts=500)

    def run():
        return yoao.attack(service, x, method="decision", queries=60, out=tmp_path)

    with pytest.raises(ConnectionError):
        run()
    for other in {"queries": 61}, {"model": Service(toys.in_numpy(toys.linear(seed=1)))}:
        given = {"model": Service(model), "queries": 60} | other
        with pytest.raises(yoao.InputError, match=r"queries was 60|other answers"):
            yoao.attack(images=x, method="decision", out=tmp_path, **given)
    service.lasts = None
    resumed = run()
    assert torch.equal(resumed.adversarial, whole.adversarial)
    assert torch.equal(resumed.forwards, whole.forwards)
    assert service.asked == whole.forwards.sum() + 17  # which tell that the model is the same
    assert not list(tmp_path.rglob("*.sqlite"))


def test_labels_that_vary_at_the_boundary_are_noticed():
    model, x, noise = toys.linear(2, (10,)), toys.images(8, (10,)), np.random.default_rng(0)
    x = x[toys.exact_distance(model, x, "l2") > 0.05]

    def noisy(u):
        return toys.classes(model, u + torch.tensor(noise.normal(0, 0.01, u.shape)).float())

    with pytest.warns(yoao.AttackWarning, match="random numbers"):
        result = yoao.attack(noisy, x, method="decision", queries=800)
    assert result.forwards.max() <= 800 and result.success.any()
    votes = torch.stack([noisy(result.adversarial) != result.label for _ in range(100)])
    assert (votes.float().mean(0)[result.success] > 0.4).all()


ANSWERS = {
    "a list": lambda z: z.argmax(1).tolist(),
    "a column": lambda z: z.argmax(1, True).int(),
    "bytes": lambda z: z.argmax(1).numpy().astype(np.uint8),
    "rows from JSON": lambda z: z.tolist(),
    "both, in NumPy": lambda z: (z.argmax(1).numpy(), z.numpy().astype(float)),
    "a dictionary": lambda z: {"label": z.argmax(1).numpy(), "version": "2"},
}


@pytest.mark.parametrize("form", ANSWERS)
def test_the_forms_of_an_answer(form):
    model, x = toys.linear(), toys.images(6)
    result = yoao.attack(lambda u: ANSWERS[form](model(u)), x, method="decision", queries=30)
    assert torch.equal(result.clean_class, toys.classes(model, x)) and result.success.all()
    assert torch.equal(result.predicted, toys.classes(model, result.adversarial))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "score"}, "only labels.*decision"),
        ({"method": "square"}, "only labels"),
        ({"method": "pgd", "substitute": toys.linear()}, "only labels"),
        ({"method": "transfer"}, "only labels"),
        ({"method": "pgd", "queries": 10}, "cannot be capped"),
        ({"queries": 1}, "at least 2"),
        ({"substitute": toys.linear(classes=2)}, "substitute has 2 classes"),
        ({"substitute": toys.in_numpy(toys.linear())}, "substitute gives no gradient"),
        ({"model": lambda u: toys.classes(toys.linear(), u) - 9}, "label -.*from 0"),
        ({"model": lambda u: 3.0 * torch.ones(len(u))}, "whole number.*integers"),
        ({"model": lambda u: np.array(["cat"] * len(u))}, "index"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    given = {"model": Service(toys.linear()), "method": "decision"} | options
    with pytest.raises(yoao.InputError, match=cause):
        yoao.attack(images=toys.images(grid=True), **given)


def test_a_target_that_is_never_seen_is_told_of():
    model, x = toys.linear(), toys.images(3, grid=True)
    with pytest.warns(yoao.AttackWarning, match="no query reached the goal"):
        result = yoao.attack(Service(model), x, method="decision", targets=7, queries=30)
    assert result.status == ["not_fooled"] * 3


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_evaluate_is_near_the_exact_figure_and_keeps_a_doubt(labels, norm):
    model, x = toys.linear(classes=3, shape=(16,)), toys.images(50, (16,))
    exact = toys.exact_distance(model, x, norm)
    budgets = exact.quantile(torch.tensor([0.3, 0.6])).tolist()

    def answer(u):
        return (toys.classes(model, u) if labels else model(u)).numpy()

    report = yoao.evaluate(answer, x, norm=norm, eps=budgets, bounds=None, queries=700)
    for eps, accuracy in report.budgets.items():
        assert -1e-6 <= accuracy - (exact > eps).float().mean() <= 0.021 + 0.02 * labels
    assert not report.reliable and report.result.forwards.max() <= 700


def test_evaluate_takes_a_faithful_substitute_and_draws_the_curve_from_labels():
    model, x = toys.linear(), toys.images(20, grid=True)
    exact, service = toys.exact_distance(model, x, "linf"), Service(model)
    report = yoao.evaluate(service, x, eps=1 / 255, substitute=model, queries=25)
    assert report.robust_accuracy == pytest.approx(float((exact > 1 / 255).float().mean()))
    assert report.result.forwards.sum() == service.asked
    curve = yoao.evaluate(Service(model), x, norm="l2", substitute=model, effort=0.01)
    assert (curve.result.distance / toys.exact_distance(model, x, "l2")).median() < 1.5


class Reordered(nn.Module):
    def __init__(self, model, scale):
        super().__init__()
        self.model, self.scale = model, scale

    def forward(self, x):
        return self.model(x.permute(0, 3, 1, 2).float() / self.scale)


@pytest.mark.parametrize("batch", [None, 1, 4])
@pytest.mark.parametrize("layout", ["channels first", "channels last", "bytes"])
def test_an_onnx_file_answers_as_its_model(batch, layout, tmp_path):
    model, x = toys.network(), toys.images(7, grid=True)
    inner, example = model, x[: batch or 2]
    if layout != "channels first":
        inner, example = (
            Reordered(model, 255 if layout == "bytes" else 1),
            example.permute(0, 2, 3, 1),
        )
        example = (255 * example).byte() if layout == "bytes" else example
    loaded = yoao.load_model(export(inner.eval(), example, tmp_path / "net.onnx", batch is None))
    assert loaded.input_shape == (3, 8, 8)
    torch.testing.assert_close(torch.tensor(loaded(x)), model(x).detach(), rtol=1e-4, atol=1e-5)


def test_the_command_evaluates_an_onnx_file_and_counts_its_queries(command, monkeypatch):
    export(toys.network(), toys.images(2))
    session, asked = onnxruntime.InferenceSession, []
    run = session.run
    monkeypatch.setattr(session, "run", lambda s, o, i: asked.append(len(i["x"])) or run(s, o, i))
    options = "--eps", "1/255", "--substitute", toys.SPEC, "--substitute", toys.SPEC
    status, _ = command(*options, "--effort", "0.01", name="evaluate", model="net.onnx")
    assert status == 0 and sum(int(row["forwards"]) for row in rows()) == sum(asked)
    command("--eps", "1/255", name="evaluate", out="torch")
    assert 0 < summary()["robust_accuracy"] == summary("torch")["robust_accuracy"] < 0.85
    assert list(Path("run/images").rglob("*.png")) and not list(Path("run").rglob("*.npy"))
    status, printed = command(model="net.onnx", out="other")
    assert status == 2 and "no gradient" in printed and "decision" in printed
    Path("bad.onnx").write_text("no model")
    assert "cannot be loaded" in command(model="bad.onnx", out="other")[1]


@pytest.mark.real
@pytest.mark.parametrize("method", ["difgsm", "tifgsm"])
def test_the_transfer_baselines_give_their_peers_images(method):
    import torchattacks

    model, x = toys.linear(shape=PHOTO), toys.images(6, PHOTO)
    labels, peer = toys.classes(model, x), getattr(torchattacks, method.upper())
    expected = peer(model, eps=0.01, alpha=0.001, decay=1.0, diversity_prob=0)(x, labels)
    result = yoao.attack(model, x, labels, method=method, eps=0.01, probability=0)
    assert ((result.adversarial - expected).abs() < 1e-6).float().mean() > 0.999
    varied = yoao.attack(model, x, labels, method=method, eps=0.01, probability=1)
    assert not torch.equal(varied.adversarial, result.adversarial)
