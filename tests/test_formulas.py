"""Each method against its closed form, or its formulas written out for one image."""

import pytest
import torch
from torch.autograd.functional import jacobian

import toys
import yoao

OVERSHOOT = 1.02


def logits_and_gradients(model, image):
    return model(image[None])[0].detach(), jacobian(lambda u: model(u[None])[0], image)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_deepfool_takes_one_exact_step_on_a_linear_model(norm):
    model, x = toys.linear(), toys.images(50)
    result = yoao.attack(model, x, method="deepfool", norm=norm)
    expected = OVERSHOOT * (toys.exact_distance(model, x, norm) + 1e-4)
    torch.testing.assert_close(result.distance, expected, rtol=1e-3, atol=1e-6)
    assert (result.steps == 1).all() and (result.backwards == 4).all()


def test_deepfool_finds_a_steep_weak_class_only_if_it_is_among_the_rivals():
    model, x = toys.linear(classes=100), toys.images(1)
    with torch.no_grad():
        model[1].weight[7] *= 300
        model[1].bias[7] -= model(x)[0, 7] + 0.2
    exact = toys.exact_distance(model, x, "l2")
    assert yoao.attack(model, x, method="deepfool").distance > 1.2 * exact
    assert yoao.attack(model, x, method="deepfool", rivals=99).distance < 1.03 * (exact + 1e-4)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_deepfool_gives_the_same_images_when_it_skips_rivals(norm):
    model, x = toys.network(classes=10), toys.images(100)
    quick, full = (
        yoao.attack(model, x, method="deepfool", norm=norm, exhaustive=exhaustive)
        for exhaustive in (False, True)
    )
    torch.testing.assert_close(quick.adversarial, full.adversarial)
    assert quick.backwards.sum() < full.backwards.sum() == 9 * full.steps.sum()


@pytest.mark.parametrize("steps", [1, 3])
def test_yoao_steps_to_the_class_with_the_largest_gradient_difference(steps):
    model, x = toys.network(), toys.images(12)
    result = yoao.attack(model, x, method="yoao", steps=steps)
    for image, adversarial, c in zip(x, result.adversarial, result.label, strict=True):
        u, r = image, 0
        for _ in range(steps):
            z, g = logits_and_gradients(model, u)
            if z.argmax() != c:
                break
            k = toys.size(g - g[c], "l2").argmax()
            w = g[k] - g[c]
            r = r + ((z[k] - z[c]).abs() / w.norm() + 1e-4) * w / w.norm()
            u = (image + OVERSHOOT * r).clamp(0, 1)
        torch.testing.assert_close(adversarial, u)
    assert torch.equal(result.backwards, 4 * result.steps)


@pytest.mark.parametrize(("steps", "rivals"), [(1, 9), (1, 2), (2, 1), (5, 1)])
def test_yoao_released_takes_the_steps_of_the_authors_code(steps, rivals):
    model, x = toys.network(), toys.images(30)
    result = yoao.attack(model, x, method="yoao-released", steps=steps, rivals=rivals)
    for image, adversarial in zip(x, result.adversarial, strict=True):
        z, g = logits_and_gradients(model, image)
        ranked = z.argsort(descending=True)[: rivals + 1]
        c, last, spread = ranked[0], ranked[-1], z.max() - z.min()
        r = -OVERSHOOT * (z[c] - z[last]) * g[c] / g[c].norm() ** 2
        for _ in range(steps - 1):
            z, g_u = logits_and_gradients(model, (image + r).clamp(0, 1))
            if z.max() - z[c] > 1e-4 * spread:  # the guard
                break
            w = g[last] - g_u[c]
            r = OVERSHOOT * (r + (z[c] - z[last]).abs() * w / w.norm() ** 2)
        if not torch.equal(adversarial, image):  # else it ended on the boundary itself
            torch.testing.assert_close(adversarial, (image + r).clamp(0, 1), rtol=0, atol=1e-4)
    assert (
        result.steps.max() >= min(steps, 2)
        and (result.adversarial != x).any(1).sum() > 0.9 * 30 * 64
    )
    if steps == 1:
        assert (result.backwards == 1).all() and (result.forwards[4:] == 2).all()


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_once_stops_at_the_boundary_of_the_strongest_rival(norm):
    model, x = toys.linear(classes=2), toys.images(50)
    result = yoao.attack(model, x, norm=norm)
    ratio = result.distance / toys.exact_distance(model, x, norm)
    assert ratio.min() >= 1 and ratio.max() < 1.03
    assert (result.backwards == 1).all()


def test_once_takes_another_gradient_only_when_allowed():
    def bent(x):
        """Raising the first entry helps only up to 0.6; the second counts only from there."""
        margin = 1 - 5 * (x[:, 0].clamp(max=0.6) - 0.5) - 3 * (x[:, 0] > 0.6) * (x[:, 1] - 0.5)
        return torch.stack([margin + 1, torch.ones_like(margin)], 1)

    x = torch.full((1, 2), 0.5)
    single, free = yoao.attack(bent, x, steps=1), yoao.attack(bent, x)
    assert single.status == ["not_fooled"] and single.backwards == 1
    assert free.status == ["fooled"] and free.backwards == 2


def test_once_leaves_a_path_that_has_gone_flat():
    def model(u):  # The steep entry gives out just short of the boundary.
        f = 0.95 * torch.tanh(40 * (u[:, 0] - 0.5)) + 0.3 * (u[:, 1] - 0.5) - 1
        return torch.stack([0 * f, f], 1)

    x = torch.full((1, 2), 0.5)
    single, usual = yoao.attack(model, x, steps=1), yoao.attack(model, x)
    assert single.distance > 0.5 and single.backwards == 1
    assert usual.backwards > 1 and 1 / 6 < usual.distance < 0.3


def test_once_does_not_run_to_the_corner_on_a_tiny_gradient():
    def cliff(x):
        margin = 1 - 1e-6 * x.sum(1) - 2 * torch.sigmoid(400 * (x.mean(1) - 0.6))
        return torch.stack([margin + 1, torch.ones_like(margin)], 1)

    result = yoao.attack(cliff, torch.full((1, 16), 0.5), norm="linf")
    assert 0.099 < result.distance < 0.16


def test_yoao_sketches_its_way_to_nearly_the_largest_difference():
    model, x = toys.network(classes=300), toys.images(12)
    sketched, exact = (
        yoao.attack(model, x, method="yoao", exhaustive=exhaustive) for exhaustive in (False, True)
    )
    assert (sketched.backwards == 13).all() and (exact.backwards == 299).all()
    shares = []
    for image, c, *found in zip(
        x, exact.label, sketched.adversarial, exact.adversarial, strict=True
    ):
        g = logits_and_gradients(model, image)[1]
        w = (g - g[c]).flatten(1)
        chosen = [torch.cosine_similarity(w, (u - image).flatten()[None]).argmax() for u in found]
        shares.append(w[torch.stack(chosen)].norm(dim=1) / w.norm(dim=1).max())
    sketched_share, exact_share = torch.stack(shares).mean(0)
    assert exact_share == 1 and sketched_share > 0.97


def test_superdeepfool_ends_on_the_nearest_linear_boundary():
    model, x = toys.linear(), toys.images(50)
    ratio = yoao.attack(model, x, method="superdeepfool").distance / toys.exact_distance(
        model, x, "l2"
    )
    assert ratio.min() >= 1 and ratio.median() < 1.002
