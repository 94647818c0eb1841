import pytest
import torch

import toys
import yoao

NORMS = ["l2", "linf", "l1", "l0"]


def tight(*arguments, **options):
    return yoao.attack(*arguments, method="tight", **options)


def fewest_entries(model, x):
    """For a linear model: saturate entries by decreasing gain until some class overtakes."""
    weight, logits = model[1].weight.detach(), model(x).detach()
    top, labels = logits.max(1)
    w, flat = weight - weight[labels, None], x.flatten(1)[:, None]
    gains = torch.maximum(w * (1 - flat), -w * flat).sort(descending=True).values.cumsum(2)
    counts = (gains <= (top[:, None] - logits)[..., None]).sum(2) + 1
    return counts.amin(1)


@pytest.mark.parametrize("norm", NORMS)
def test_the_optimum_of_a_linear_model(norm):
    model, x = toys.linear(), toys.images(200)
    result = tight(model, x, norm=norm)
    if norm == "l0":
        ratio = result.distance / fewest_entries(model, x)
        assert ratio.min() >= 1 and (ratio == 1).float().mean() > 0.95
    else:
        ratio = result.distance / toys.exact_distance(model, x, norm)
        # The closed form ignores the range, which a change of few entries can meet.
        ratio = ratio[result.distance < 0.24]
        assert ratio.min() >= 1 and ratio.median() < 1.012 and ratio.quantile(0.95) < 1.04


def test_it_turns_to_a_weaker_class_that_rises_faster():
    model, x = toys.linear(classes=3), toys.images(300)
    # Class 2 is a steeper relative of class 1.
    for values in model[1].weight.data, model[1].bias.data:
        values[2] = 1.5 * values[1] + 0.7 * values[2] - 0.5 * values[0]
    model[1].bias.data[0] += 0.3
    strongest = model(x).topk(2).indices[:, 1:]
    distances = toys.distances_to_classes(model, x, "l2")
    misleading = distances.gather(1, strongest)[:, 0] > 1.2 * distances.amin(1)
    ratio = tight(model, x).distance / distances.amin(1)
    assert misleading.sum() > 20 and ratio[misleading].median() < 1.03


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("factor", "shift"), [(1024, 0), (1 / 1024, 0), (1, 3)])
def test_scaling_or_shifting_the_logits_changes_nothing(norm, factor, shift):
    model, x = toys.network(), toys.images(30)
    plain = tight(lambda u: model(u), x, norm=norm, steps=10)
    changed = tight(lambda u: factor * model(u) + shift, x, norm=norm, steps=10)
    assert (changed.distance / plain.distance - 1).abs().median() < 0.003


@pytest.mark.parametrize("norm", NORMS)
def test_more_steps_buy_smaller_norms(norm):
    model, x = toys.network(), toys.images(60)
    few, many = (tight(model, x, norm=norm, steps=steps) for steps in (2, 40))
    assert many.success.all() and (many.backwards == 40).all()
    assert (many.distance / few.distance).mean() < 0.99


def test_among_equal_linf_levels_the_smaller_l2_is_taken():
    model, x = toys.linear(classes=2), toys.images(100, grid=True)
    result = tight(model, x, norm="linf")
    levels = (255 * toys.exact_distance(model, x, "linf")).ceil()
    assert ((255 * result.distance).round() == levels).float().mean() > 0.97
    # The least L2 within those levels, by bisection on the Lagrange multiplier.
    w = (model[1].weight[0] - model[1].weight[1]).detach().abs()
    gap, low, high = model(x).detach().diff().abs(), torch.zeros(100, 1), torch.full((100, 1), 1e6)
    for _ in range(50):
        t = (low + high) / 2
        enough = (t * w).round().minimum(levels[:, None]) @ w[:, None] / 255 > gap
        low, high = low.where(enough, t), t.where(enough, high)
    least = (high * w).round().minimum(levels[:, None]).norm(dim=1) / 255
    assert (toys.size(result.adversarial - x, "l2") / least).quantile(0.9) < 1.02


def test_rows_with_a_long_way_to_go_get_more_steps():
    model, x = toys.linear(classes=2), toys.images(20)
    model[1].bias.data[0] += 1
    far, near = tight(model, x), tight(toys.linear(classes=2), x)
    assert far.steps.min() > 2 * near.steps.min() and far.success.all()


@pytest.mark.parametrize("norm", ["l2", "linf", "l1"])
@pytest.mark.parametrize("classes", [10, 1000])
def test_it_finds_a_class_that_is_low_but_steep(norm, classes):
    model, x = toys.linear(classes), toys.images(60)
    weight, bias = model[1].weight.data, model[1].bias.data
    # The last class answers only to a direction in which the inputs do not vary.
    x = (x.flatten(1) - (x.flatten(1) - 0.5).mean(1, True)).view_as(x)
    weight[-1], bias[-1] = 40, -40 * 0.5 * weight.shape[1] - 5
    exact, nearest = toys.distances_to_classes(model, x, norm).min(1)
    steep = (nearest == classes - 1) & (model(x).argmin(1) == classes - 1)
    ratio = tight(model, x, norm=norm).distance / exact
    assert steep.sum() > 10 and ratio[steep].quantile(0.95) < 1.05


def test_a_row_stops_when_it_has_settled():
    x = toys.images(60)
    straight, bent = (
        tight(model, x).backwards.float() for model in (toys.linear(2), toys.network())
    )
    assert straight.median() <= 5 and bent.min() < bent.max() < 20
