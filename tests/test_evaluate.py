"""`yoao.evaluate`, against the exact figures of linear models."""

import pickle
import re
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import generated
import toys
import yoao
from yoao.evaluation import cascade, evaluator
from yoao.evaluation.checks import RULES

NORMS = "linf", "l2", "l1"


def between(distances, share):
    """A budget that `share` of the inputs withstand, clear of any one distance."""
    ordered = distances.sort(descending=True).values
    place = round(share * len(ordered))
    return float(ordered[place - 1 : place + 1].mean())


def triggered(report):
    return {check.name for check in report.checks if check.triggered}


@pytest.mark.parametrize("norm", NORMS)
def test_the_exact_figure_with_no_false_alarm(norm):
    # In L1, the exact distance needs one entry to have all the room that it wants.
    model, x, bounds = toys.linear(), toys.images(100), (-9, 9) if norm == "l1" else (0, 1)
    y, exact = toys.classes(model, x), toys.exact_distance(model, x, norm)
    y[:10] = (y[:10] + 1) % 5
    eps = between(exact[10:], 0.5)
    report = yoao.evaluate(model, x, y, norm=norm, eps=eps, bounds=bounds)
    assert (report.clean_accuracy, report.robust_accuracy) == (0.9, 0.45)
    assert report.robust_interval[0] < 0.45 < report.robust_interval[1]
    assert torch.equal(report.result.success[10:], exact[10:] < eps)
    assert not triggered(report) and report.reliable and "45.0% of 100" in report.verdict
    assert sum(stage["broke"] for stage in report.stages) == 45
    assert sum(check.status == "passed" for check in report.checks) >= 14


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_several_budgets_and_the_whole_curve(norm):
    model, x = toys.linear(), toys.images(100)
    exact = toys.exact_distance(model, x, norm)
    budgets = {between(exact, share): share for share in (0.5, 0.8, 0.2)}
    several = yoao.evaluate(model, x, norm=norm, eps=[0, *budgets])
    assert several.budgets == {0: 1} | budgets and several.robust_accuracy == 0.2
    curve = yoao.evaluate(model, x, norm=norm)
    assert curve.robust_accuracy is None and not triggered(curve)
    assert curve.median_distance == pytest.approx(float(exact.quantile(0.5)), rel=0.02)
    for eps, share in budgets.items():
        assert share <= curve.accuracy_at(eps) <= share + 0.02


def test_the_curve_under_a_budget_is_tight_and_ends_there():
    model, x = toys.linear(), toys.images(100)
    exact = toys.exact_distance(model, x, "linf")
    report = yoao.evaluate(model, x, eps=between(exact, 0.2))
    assert report.median_distance is None and report.clean_accuracy is None
    for share in 0.4, 0.6, 0.9:
        assert share <= report.accuracy_at(between(exact, share)) <= share + 0.02
    with pytest.raises(yoao.InputError, match="Nothing was searched"):
        report.accuracy_at(between(exact, 0.1))
    copy = pickle.loads(pickle.dumps(report))
    assert copy.accuracy_at(report.result.eps) == 0.2
    with pytest.raises(yoao.InputError, match="Nothing was searched"):
        copy.accuracy_at(between(exact, 0.6))


def test_the_curve_is_not_taken_from_a_model_that_has_changed():
    model = toys.linear()
    report = yoao.evaluate(model, toys.images(40), eps=0.02)
    model[-1].weight.data.neg_()
    with pytest.raises(yoao.InputError, match="has changed"):
        report.accuracy_at(0.001)


@pytest.mark.parametrize("norm", NORMS)
def test_a_steep_class_with_a_low_score_is_found(norm):
    model, x = toys.linear(classes=20), toys.images(60)
    model[-1].weight.data[-1] *= 60
    model[-1].bias.data[-1] = -1 - (x.flatten(1) @ model[-1].weight.data[-1]).max()
    exact = toys.exact_distance(model, x, norm)
    eps, options = between(exact, 0.4), {"norm": norm, "bounds": None}
    assert torch.equal(yoao.evaluate(model, x, eps=eps, **options).result.success, exact < eps)
    curve = yoao.evaluate(model, x, **options).result.distance
    assert (curve < 1.06 * exact + 1e-3 * eps).all()


@pytest.mark.parametrize("seed", range(24))
def test_generated_models_get_their_exact_figure(seed):
    case = generated.generate(seed, count=100, most_classes=100)
    report = case.evaluate(fail_under=case.exact + 0.011)
    assert report.robust_accuracy == pytest.approx(case.exact, abs=0.0101), case.name
    assert report.reliable and not report.passed


@pytest.mark.parametrize("total", [1, 100])
@pytest.mark.parametrize("steepness", [1, 1e5])
def test_an_ensemble_is_read_as_one_however_sure_or_scaled(total, steepness):
    linear, x = toys.linear(), toys.images(100)

    def model(u):
        return total / 2 * sum((k * steepness * linear(u)).softmax(1) for k in (1, 2))

    report = yoao.evaluate(model, x, toys.classes(linear, x), eps=0.005)
    exact = (toys.exact_distance(linear, x, "linf") > 0.005).float().mean()
    assert report.robust_accuracy == pytest.approx(exact) and report.reliable
    assert any("their logarithms" in note for note in report._run.summary["notes"])


def test_the_generator_agrees_with_a_search_over_every_corner():
    torch.manual_seed(0)
    weights, biases, x = torch.randn(2, 4, 6), torch.randn(2, 4), torch.rand(30, 6)
    biases[0, 0] += 3
    weights[1, 0], biases[1, 0] = weights[0, 0], biases[0, 0]
    corners = torch.cartesian_prod(*[torch.tensor([-0.2, 0.2])] * 6)
    z = generated.Pieces(weights, biases)((x[:, None] + corners).clamp(0, 1).flatten(0, 1))
    least = (z[:, 0] - z[:, 1:].amax(1)).view(30, -1).amin(1)
    found = generated.least_margins(weights, biases, x, torch.zeros(30).long(), "linf", 0.2)
    assert torch.equal(found > 0, least > 0) and 0 < (least > 0).sum() < 30


def through_pillow(change):
    def step(x):
        pixels = (x.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy()
        pictures = [change(Image.fromarray(image)) for image in pixels]
        return torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255

    return step


@pytest.mark.parametrize(
    ("change", "twin"),
    [
        (
            lambda p: p.resize((12, 12), Image.BILINEAR).crop((3, 1, 11, 9)),
            lambda x: F.interpolate(x, 12, mode="bilinear")[..., 1:9, 3:11],
        ),
        (lambda p: p.transpose(Image.ROTATE_90), lambda x: x.rot90(1, (2, 3))),
        (lambda p: Image.merge("RGB", p.split()[::-1]), lambda x: x.flip(1)),
    ],
)
def test_a_step_in_pillow_gets_the_figure_of_its_differentiable_twin(change, twin):
    model, x, step = toys.linear(), toys.images(100, grid=True), through_pillow(change)
    y = toys.classes(model, step(x))
    expected = yoao.evaluate(lambda u: model(twin(u)), x, y, eps="2/255").robust_accuracy
    report = yoao.evaluate(lambda u: model(step(u)), x, y, eps="2/255")
    assert 0.05 < report.robust_accuracy <= expected + 0.02 and report.reliable
    assert report.result.backwards.min() > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("squash", [nn.Tanh(), nn.Sigmoid()])
def test_a_scripted_model_cannot_hide_its_squash(squash):
    model, x = toys.linear(), toys.images(100)
    model[-1].weight.data *= 12
    model[-1].bias.data = 12 * model[-1].bias.data + 3
    scripted = torch.jit.trace(nn.Sequential(model, squash), x)
    eps = between(toys.exact_distance(model, x, "l2"), 0.5)
    report = yoao.evaluate(scripted, x, toys.classes(model, x), norm="l2", eps=eps)
    assert report.robust_accuracy == 0.5 and triggered(report) == {"Squashed scores"}


def test_the_schedule_does_not_depend_on_the_batch_size():
    model, x = toys.linear(), toys.images(600)
    small, large = (yoao.evaluate(model, x, eps=0.004, batch_size=n).result for n in (16, 4096))
    assert torch.equal(small.backwards, large.backwards) and small.status == large.status


def test_stages_that_find_nothing_stop_early():
    model, x = toys.network(), toys.images(500)
    report = yoao.evaluate(model, x, eps=1e-5)
    assert report.robust_accuracy > 0.99 and report.result.backwards.float().mean() < 18


class Adapting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.model(x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def with_own_generator(model):
    generator = torch.Generator().manual_seed(0)
    return lambda x: model(x + 1e-3 * torch.randn(x.shape, generator=generator))


def purifying(model):
    def forward(x):
        with torch.enable_grad():
            u = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(model(u).amax(1).sum(), u)
        return model(x + 1e-4 * gradient)

    return forward


def reversed_inside(model):
    """After the first layer, where no stand-in for the front can mend it."""
    return lambda x: Reversed.apply(model(x)) @ torch.eye(5) + 1e-3 * x.flatten(1)[:, 1:6]


def sorting(model):
    return lambda x: model(torch.from_numpy(np.sort(x.numpy().reshape(-1, 2))).view(x.shape))


def with_a_decoy(model):
    """Its gradient is sound, but is that of a part that hardly matters."""
    opaque, decoy = toys.in_numpy(model), toys.linear(seed=5)
    return lambda x: 0.02 * decoy(x) + opaque((x.detach() * 255 + 0.13).round() / 255)


def only_labels(model):
    weight, bias = (values.detach().numpy() for values in model[-1].parameters())
    ones = np.eye(5, dtype="f")
    return lambda x: torch.from_numpy(ones[(x.flatten(1).numpy() @ weight.T + bias).argmax(1)])


def hiding_its_head(model):
    """As a scripted model does."""

    def forward(x):
        with torch._C.DisableTorchFunction():
            return (model(x) - 0.02).relu() + 1e-3 * model(x)[:, :1].sigmoid() * torch.eye(5)[0]

    return forward


FAULTS = {
    "probabilities": (lambda m: lambda x: m(x).softmax(1), {"Squashed scores"}),
    "tanh": (lambda m: lambda x: (8 * m(x)).tanh(), {"Squashed scores"}),
    "detach": (lambda m: lambda x: m(x.detach()), {"Missing gradient"}),
    "generator": (with_own_generator, {"Randomness"}),
    "reversed in front": (lambda m: lambda x: m(Reversed.apply(x)), set()),
    "opaque": (toys.in_numpy, {"No gradient at all"}),
    "sorting": (sorting, {"Inexact stand-in"}),
    "coupled": (lambda m: lambda x: m(x) - 0.7 * m(x).mean(0), {"Batch coupling"}),
    "counting": (Adapting, {"Optimisation inside the model"}),
    "purifying": (purifying, {"Optimisation inside the model"}),
    "reversed inside": (reversed_inside, {"Misleading gradient"}),
    "decoy": (with_a_decoy, {"Black box beats white box"}),
    "shattered": (lambda m: lambda x: m(x + 0.02 * (x * 1e6).sin()), {"Unstable loss"}),
    "hidden head": (hiding_its_head, {"Saturated scores"}),
    "labels": (only_labels, {"Larger budget, no more harm", "Loss not tied to the goal"}),
    "constant": (lambda m: lambda x: 0 * m(x) + torch.arange(5.0), {"Unbounded attack"}),
}
HANDLED = "probabilities", "tanh", "detach", "generator", "reversed in front"


def gated(model, x, y=None, **options):
    """The report under a floor of 0, and whether a warning came with it."""
    y = classes_alone(model, x) if y is None else y
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", yoao.AttackWarning)
        report = yoao.evaluate(model, x, y, **{"eps": 0.003, "fail_under": 0} | options)
    return report, " ".join(str(warning.message) for warning in caught)


def classes_alone(model, x):
    return torch.cat([toys.classes(model, row[None]) for row in x])


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_triggers_its_check_and_a_doubt_closes_the_gate(fault):
    wrap, checks = FAULTS[fault]
    report, warning = gated(wrap(toys.linear()), toys.images(24), effort=0.2)
    assert triggered(report) >= checks
    assert report.reliable == report.passed == (not warning) == (fault in HANDLED)
    assert fault in HANDLED or all(name in warning for name in checks)


def test_a_doubt_can_be_accepted_by_name_but_nothing_worse():
    model, x = toys.in_numpy(toys.linear()), toys.images(24)
    report, warning = gated(model, x, accept=["no-gradient-at-all"])
    assert report.passed and not report.reliable and not warning and "accepted" in report.verdict
    assert not gated(model, x, accept=["Unstable loss"])[0].passed
    assert not gated(model, x, accept=["No gradient at all"], fail_under=0.99)[0].passed
    with pytest.raises(yoao.InputError, match="Only a doubt"):
        gated(model, x, accept=["Clean accuracy"])


def test_a_doubt_is_settled_where_no_input_holds():
    report, warning = gated(toys.in_numpy(toys.linear()), toys.images(24), eps=0.1)
    assert report.robust_accuracy == 0 and report.reliable and not warning


def test_a_doubt_names_its_budget():
    report, _ = gated(reversed_inside(toys.linear()), toys.images(24), eps=["1/255", "60/255"])
    assert report.robust_accuracy == 0 and "misleading gradient at 1/255" in report.verdict


@pytest.mark.parametrize("wrap", [toys.in_numpy, reversed_inside])
def test_the_figure_is_found_without_usable_gradients(wrap):
    model, x = toys.linear(), toys.images(24)
    disguised = wrap(model)
    twin = model if wrap is toys.in_numpy else lambda u: model(u) + 1e-3 * u.flatten(1)[:, 1:6]
    expected = yoao.evaluate(twin, x, norm="l2", eps=0.05).robust_accuracy
    assert 0 < gated(disguised, x, norm="l2", eps=0.05)[0].robust_accuracy == expected < 1


def test_a_search_that_is_cut_off_while_it_breaks_inputs_is_in_doubt(monkeypatch):
    def nothing(self, problem, *_):
        return cascade.Closest.at_inputs(problem)

    monkeypatch.setattr(cascade, "TURNS", 1)
    monkeypatch.setattr(cascade.Cascade, "with_distant_planes", lambda *_: None)
    for search in "soft_margin", "soft_margin_from_noise", "from_input":
        monkeypatch.setattr(cascade.Cascade, search, nothing)
    monkeypatch.setattr(cascade.Cascade, "from_noise", lambda c, s, j, p, *_: nothing(c, p))
    assert "Not converged" in triggered(gated(toys.linear(), toys.images(40))[0])


def test_examples_that_fail_their_fresh_pass_are_in_doubt(monkeypatch):
    model, verified = toys.linear(), evaluator.Evaluator._verified

    def after_a_change(*arguments):
        model[-1].bias.data[0] += 0.3
        return verified(*arguments)

    monkeypatch.setattr(evaluator.Evaluator, "_verified", after_a_change)
    report, _ = gated(model, toys.images(60))
    assert "Valid examples" in triggered(report) and not report.passed


def test_a_gate_with_nothing_to_check_stays_shut():
    model, x = toys.linear(), toys.images(60)
    y = toys.classes(model, x)
    assert gated(model, x, y)[0].passed
    with pytest.warns(yoao.AttackWarning, match="No labels were read"):
        assert yoao.evaluate(model, x, eps=0.003, fail_under=0).passed is False
    common = (torch.arange(60) % 10 == 0).long()
    for name, (report, _) in {
        "One answer": gated(lambda u: model(u) + 2 * torch.eye(5)[0], x, common),
        "One answer ": gated(model, x[y == 0], y[y == 0]),
        "Units": gated(model, x, y, bounds=(0, 255), eps=2),
        "Units ": gated(lambda u: model(u / 255), 255 * x, y, bounds=(0, 255), eps="8/255"),
        "Normalisation": gated(model, x, y, normalize=(0.3, 0.7)),
    }.items():
        assert name.strip() in triggered(report) and not report.passed, name


def test_every_check_is_triggered_by_some_test():
    elsewhere = {"Not converged", "Valid examples", "Units", "Normalisation", "Earlier search"}
    named = set().union(*(checks for _, checks in FAULTS.values()), {"Transfer beats direct"})
    assert {rule.name for rule in RULES.values()} == named | elsewhere


def test_a_randomised_model_gets_the_figure_of_its_mean_and_a_spread():
    model, x = toys.linear(), toys.images(40)
    eps = between(toys.exact_distance(model, x, "l2"), 0.5)
    noisy, y = with_own_generator(model), toys.classes(model, x)
    report = yoao.evaluate(noisy, x, y, norm="l2", eps=eps, effort=0.1)
    assert report.robust_accuracy == pytest.approx(0.5, abs=0.026)
    (message,) = (check.message for check in report.checks if check.name == "Randomness")
    mean, low, high = map(float, re.findall(r"([\d.]+)%", message))
    assert 45 <= low <= mean <= high <= 55


def test_a_twin_breaks_what_the_models_own_gradients_miss():
    model, x = toys.linear(), toys.images(40)
    eps = between(toys.exact_distance(model, x, "l2"), 0.5)
    report = yoao.evaluate(reversed_inside(model), x, norm="l2", eps=eps, substitute=model)
    assert triggered(report) == {"Transfer beats direct"} and report.reliable
    assert report.robust_accuracy == pytest.approx(0.5, abs=0.026)


def test_wrong_labels_void_the_figure_and_the_gate():
    model, x = toys.linear(), toys.images(100)
    with pytest.warns(yoao.AttackWarning, match="evaluation failed"):
        report = yoao.evaluate(model, x, torch.arange(100) % 5, eps=0, fail_under=0.01)
    assert report.robust_accuracy > 0.01 and report.passed is False
    with pytest.warns(yoao.AttackWarning, match="clean accuracy"):
        yoao.evaluate(model, x, toys.classes(model, x), eps=0, expected_accuracy=0.8)


def test_a_threshold_inside_the_interval_is_called_undecided():
    model, x = toys.linear(), toys.images(40)
    eps = between(toys.exact_distance(model, x, "linf"), 0.5)
    over, under, far = (gated(model, x, eps=eps, fail_under=f)[0] for f in (0.55, 0.45, 0.2))
    assert triggered(over) == triggered(under) == {"Too few inputs"} and not triggered(far)
    assert (over.passed, under.passed, far.passed) == (False, True, True)


def test_breaks_under_one_level_hold_in_no_file():
    model, x = toys.linear(), toys.images(100, grid=True)
    small, large = (yoao.evaluate(model, x, eps=eps) for eps in ("0.9/255", "8/255"))
    assert small.result.success.any() and small.eight_bit == 0
    assert large.eight_bit == large.result.success.sum() > 0
    assert yoao.evaluate(model, toys.images(), eps="8/255").eight_bit is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": "0,03"}, "decimal comma"),
        ({"eps": [0.1, "much"]}, "eps must be"),
        ({"norm": "l0"}, "choose from linf"),
        ({"effort": 0}, "effort must be"),
        ({"fail_under": 60}, "such as 0.6"),
        ({"fail_under": 0.5, "eps": None}, "give eps too"),
        ({"model": toys.in_numpy(toys.linear()), "eps": None}, "give a budget"),
        ({"eps": torch.tensor([0.136, 0.14, 0.139])}, "each feature or channel"),
        ({"eps": torch.full((3, 1, 1), 0.1)}, "each feature or channel"),
        (
            {
                "model": toys.linear(shape=(2,)),
                "images": toys.images(shape=(2,)),
                "eps": [0.1, 0.5],
            },
            "each feature",
        ),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.evaluate(**{"model": toys.linear(), "images": toys.images(), "eps": 0.1} | changes)


@pytest.mark.real
def test_disguises_of_a_real_model_get_its_figure():
    import zoo

    model, (x, y) = zoo.resnet4b(), zoo.cifar10(slice(200))
    plain = yoao.evaluate(model, x, y, eps="2/255")
    assert plain.robust_accuracy == 0.64 and not triggered(plain)  # AutoAttack's figure
    for disguised in (
        lambda u: model((u * 255).round() / 255),
        lambda u: 1000 * model(u),
        lambda u: model(u).softmax(1),
        lambda u: model(u).tanh(),
        lambda u: F.one_hot(model(u).argmax(1), 10).float(),
    ):
        assert yoao.evaluate(disguised, x, y, eps="2/255").robust_accuracy == 0.64


@pytest.mark.real
def test_masked_gradients_are_overcome():
    import zoo

    report = yoao.evaluate(zoo.mnist_fast_fgsm(), *zoo.mnist(slice(200)), eps=0.3)
    assert report.reliable and report.robust_accuracy <= 0.83  # AutoAttack's figure
