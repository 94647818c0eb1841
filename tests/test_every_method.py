"""What holds for every method and norm, and for `evaluate`."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import toys
import yoao

pytestmark = pytest.mark.parametrize(("method", "norm"), toys.WITH_EVALUATE)


@pytest.fixture
def attack(method, norm):
    return partial(toys.attack, method, norm)


@pytest.fixture
def fools(method):
    """Whether the method did what it can on an easy problem. Random search need not fool all."""
    return lambda success: success.all() if toys.takes_gradients(method) else success.any()


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("seed", range(2))
def test_flags_agree_with_the_model(attack, method, norm, grid, steps, seed):
    model, x = toys.network(seed), toys.images(40, seed=seed, grid=grid)
    y = toys.classes(model, x)
    result = attack(model, x, y, steps=steps)
    alone = torch.cat([toys.classes(model, image[None]) for image in result.adversarial])
    assert result.success.any()
    assert torch.equal(result.predicted, alone)
    assert torch.equal(result.success, alone != y)
    assert result.status == ["fooled" if ok else "not_fooled" for ok in result.success]
    expected = toys.size(result.adversarial - x, norm).where(result.success, torch.inf)
    torch.testing.assert_close(result.distance, expected)
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    assert (result.steps[~result.success] >= 1).all()
    assert method == "evaluate" or toys.has_a_cap(method) or (result.steps <= steps).all()
    assert not result.adversarial.requires_grad
    if grid:
        assert torch.equal((result.adversarial * 255).round().byte() / 255, result.adversarial)


def test_the_model_saw_each_success_and_the_passes_are_counted(attack):
    model, x = toys.Recording(toys.network()), toys.images(90, grid=True)
    result = attack(model, x, steps=4)
    assert result.forwards.sum() == len(model.seen)
    assert result.backwards.sum() == model.backwards
    seen = {image.contiguous().numpy().tobytes() for image in model.seen}
    assert all(image.numpy().tobytes() in seen for image in result.adversarial[result.success])


def test_already_wrong_inputs_come_back_unchanged(attack, fools):
    model, x = toys.linear(), toys.images(10)
    y = toys.classes(model, x)
    y[:3] = (y[:3] + 1) % 5
    result = attack(model, x, y, steps=20)
    assert result.status[:3] == ["already_wrong"] * 3 and fools(result.success[3:])
    assert torch.equal(result.adversarial[:3], x[:3])
    assert not result.distance[:3].any() and not result.success[:3].any()


def test_batch_size_changes_nothing(attack):
    model, x = toys.linear(), toys.images(11)
    first, *others = (attack(model, x, batch_size=size) for size in (1, 4, 11))
    for other in others:
        assert other.status == first.status
        torch.testing.assert_close(other.distance, first.distance, rtol=5e-3, atol=1e-6)


@pytest.mark.parametrize("grid", [False, True])
def test_the_budget_holds(attack, method, norm, grid):
    model, x = toys.linear(), toys.images(60, grid=grid)
    free = attack(model, x, steps=20, **{"eps": None} if method == "evaluate" else {})
    minimal = method in (*toys.MINIMAL, "evaluate")
    eps = float(free.distance[free.success].median()) / (1 if minimal else 20)
    eps = max(eps, 1 / 255) if grid else eps
    result = attack(model, x, steps=20, eps=eps)
    assert (toys.size(result.adversarial - x, norm) <= eps * (1 + 1e-5) + 1e-7).all()
    assert torch.equal(result.success, toys.classes(model, result.adversarial) != result.label)
    assert not result.success.all() or norm == "l0"  # where one entry can be enough
    if minimal:
        assert result.success[free.distance <= eps].all()


@pytest.mark.parametrize("grid", [False, True])
def test_masked_entries_stay(attack, fools, grid):
    model, x = toys.linear(), toys.images(grid=grid)
    mask = torch.rand(len(x), 1, 8, 8, generator=torch.Generator().manual_seed(0)) < 0.6
    result = attack(model, x, mask=mask, steps=20)
    assert fools(result.success)
    assert not ((result.adversarial - x) * ~mask).any()


def test_pixels_in_0_to_255_give_the_same_verdicts(attack, norm):
    model, x = toys.linear(), toys.images()
    plain = attack(model, x)
    wide = attack(lambda pixels: model(pixels / 255), x * 255, bounds=(0, 255))
    assert wide.status == plain.status
    scale = 1 if norm == "l0" else 255
    torch.testing.assert_close(wide.distance, plain.distance * scale, rtol=5e-3, atol=0)


@pytest.mark.parametrize("shape", [(1, 6, 32), (50,), (3, 4, 5, 5)])
def test_other_shapes(attack, method, fools, shape):
    model, x = toys.linear(shape=shape), toys.images(shape=shape)
    if method in toys.IMAGES_ONLY and len(shape) != 3:
        with pytest.raises(yoao.InputError, match="needs images"):
            attack(model, x)
        return
    result = attack(model, x, steps=20)
    assert fools(result.success) and result.adversarial.shape == x.shape


def test_two_classes(attack, fools):
    assert fools(attack(toys.linear(classes=2), toys.images(), steps=20).success)


def test_the_caller_is_left_as_found(attack):
    model, x = toys.network().train(), toys.images(80)
    model[1].eval()
    model[0].weight.requires_grad_(False)
    model(x).sum().backward()
    before, inputs = copy.deepcopy(model), x.clone()
    gradients = [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]
    random_state = torch.get_rng_state()

    result = attack(model, x)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(x, inputs) and not x.requires_grad
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [False] + [True] * 8
    assert torch.equal(result.adversarial, attack(before.eval(), x).adversarial)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_enclosing_mode_changes_nothing(attack, mode):
    model = toys.network()
    outside = attack(model, toys.images(), toys.classes(model, toys.images()))
    labels = outside.label
    with mode():
        inside = attack(model, toys.images(), labels.clone())
        assert not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    assert torch.equal(inside.adversarial, outside.adversarial)


def test_an_input_that_is_not_finite_is_invalid(attack, fools):
    model, x = toys.linear(), toys.images()
    x[2, 0, 0, 0] = torch.nan
    with pytest.warns(yoao.AttackWarning, match="1 of 11 inputs .* not finite"):
        result = attack(model, x, steps=20)
    assert result.status[2] == "invalid" and fools(result.success[torch.arange(11) != 2])
    assert result.distance[2] == torch.inf


def test_a_model_without_gradients_is_named_or_needs_none(attack, method):
    model = toys.in_numpy(toys.linear())
    if method == "evaluate" or not toys.takes_gradients(method):
        assert attack(model, toys.images(40)).success.any()
        return
    with pytest.raises(yoao.InputError, match=r"no gradient.*substitute"):
        attack(model, toys.images())


def rounding(x):
    return (x * 255).round() / 255


def flipped_in_numpy(x):
    return torch.from_numpy(x.numpy()[..., ::-1].copy())


def confident(model, x):
    return 3000 * model(x)


# Each makes the decisions of the plain model, and has a note that says what was done about it.
DISGUISES = {
    "rounding": (lambda model, x: model(rounding(x)), "BPDA"),
    "rounding in place": (lambda model, x: model(x.mul(255).add_(0.5).floor_() / 255), "BPDA"),
    "a cast": (lambda model, x: model((x * 255 + 0.5).byte() / 255), "BPDA"),
    "a division": (lambda model, x: model((x * 255 + 0.5) // 1 / 255), "BPDA"),
    "detach": (lambda model, x: model(x.detach()), "BPDA"),
    "NumPy": (lambda model, x: model(torch.from_numpy(x.numpy() * 1)), "BPDA"),
    "no_grad": (lambda model, x: torch.no_grad()(model)(x), "BPDA"),
    "a flip and back": (lambda model, x: model(flipped_in_numpy(x.flip(3))), "BPDA"),
    "tanh": (lambda model, x: (8 * model(x)).tanh(), "keeps the order"),
    "one-hot": (lambda model, x: torch.eye(5)[model(x).argmax(1)], "keeps the order|probabil"),
    "a saturated softmax": (lambda model, x: confident(model, x).softmax(1), "probabilities"),
    "large logits": (confident, None),
    "small logits": (lambda model, x: model(x) / 1000, None),
    "a tuple": (lambda model, x: (model(x), x), None),
    "a dictionary": (lambda model, x: {"features": model(x) * 0, "logits": model(x)}, None),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_the_same_decisions_in_disguise(attack, method, fools, disguise):
    (wrap, note), model, x = DISGUISES[disguise], toys.linear(), toys.images(grid=True)
    expected = note and method != "evaluate" and (note != "BPDA" or toys.takes_gradients(method))
    if toys.has_a_cap(method) and note == "keeps the order":  # An outsider cannot look inside.
        expected = False
    with pytest.warns(yoao.AttackWarning, match=note) if expected else nullcontext():
        result = attack(partial(wrap, model), x, steps=20)
    assert fools(result.success)
    assert torch.equal(result.success, toys.classes(model, result.adversarial) != result.label)
    if method in ("once", "tight", "deepfool", "superdeepfool", "evaluate"):
        plain = attack(model, x, steps=20)
        torch.testing.assert_close(result.distance, plain.distance, rtol=0.1, atol=0)


def test_a_substitute_gives_the_gradients_and_the_model_the_verdicts(attack, fools):
    model, x = toys.linear(), toys.images()
    result = attack(toys.in_numpy(model), x, substitute=model, steps=20)
    assert fools(result.success)
    assert torch.equal(result.success, toys.classes(model, result.adversarial) != result.label)


@pytest.mark.filterwarnings("ignore:The model has one output")
@pytest.mark.parametrize("squash", [lambda z: z, torch.sigmoid])
def test_one_output_is_two_classes(attack, fools, squash):
    model, x = toys.linear(classes=1), toys.images(20)
    result = attack(lambda u: squash(model(u))[:, 0], x, steps=20)
    assert torch.equal(result.clean_class, (model(x)[:, 0] > 0).long()) and fools(result.success)
    assert torch.equal(result.predicted, (model(result.adversarial)[:, 0] > 0).long())


@pytest.mark.filterwarnings("ignore:.*zero or non-finite gradient")
def test_a_nan_in_the_gradient_never_reaches_the_result(attack, fools):
    model, x = toys.linear(), toys.images()
    x[:4, 0, 0, 0] = 0

    def rooted(u):
        return model(u.sqrt() ** 2)

    result = attack(rooted, x, steps=20)
    assert fools(result.success) and result.adversarial.isfinite().all()
    assert torch.equal(result.success, toys.classes(rooted, result.adversarial) != result.label)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_number_formats(attack, dtype):
    model, x = toys.linear().to(dtype), toys.images().to(dtype)
    result = attack(model, x, steps=20)
    assert result.adversarial.dtype == torch.promote_types(dtype, torch.float32)
    fooled = toys.classes(model, result.adversarial.to(dtype)) != result.label
    assert result.success.any() and fooled[result.success].all()


@pytest.mark.filterwarnings("ignore:The model draws random numbers")
@pytest.mark.parametrize("private", [False, True])
def test_a_lucky_draw_is_no_success(attack, method, private):
    model, x = toys.linear(), toys.images()
    generator = torch.Generator().manual_seed(0) if private else None

    def noisy(u):
        return model(u + 0.01 * torch.randn(u.shape, generator=generator))

    result = attack(noisy, x, toys.classes(model, x), steps=10, **toys.enough_for_votes(method))
    torch.manual_seed(5)
    fooled = torch.stack(
        [toys.classes(noisy, result.adversarial) != result.label for _ in range(200)]
    )
    assert (fooled.float().mean(0)[result.success] > 0.4).all()
    if method in ("once", "tight", "pgd", "apgd", "evaluate"):
        assert "not_fooled" not in result.status


@pytest.mark.filterwarnings("ignore:.*(rest of its batch|coupling)")
def test_a_success_holds_alone_where_a_batch_shares_its_scale(attack):
    model, x = toys.linear(), toys.images() * torch.linspace(0.9, 1.1, 11).view(-1, 1, 1, 1)

    def coupled(u):
        return model(u * 0.75 / u.detach().max())

    result = attack(coupled, x, steps=8)
    alone = torch.cat([toys.classes(coupled, image[None]) for image in result.adversarial])
    assert result.success.any() and torch.equal(result.success, alone != result.label)


@pytest.mark.parametrize("kept", [0.0, 0.5, 0.9])
def test_a_model_with_a_memory_is_refused(attack, method, kept):
    model, state = toys.linear(), torch.zeros(5)

    def remembering(u):
        logits = model(u) + state
        state.copy_(kept * state + (1 - kept) * model(u).detach().mean(0))
        return logits

    with pytest.raises(yoao.InputError, match="came before"):
        attack(remembering, toys.images(), **toys.enough_for_votes(method))


def test_an_input_off_the_grid_leaves_the_others_on_it(attack, method, fools):
    model, x = toys.linear(), toys.images(grid=True)
    x[3] += 0.001
    result, others = attack(model, x, steps=20), torch.arange(11) != 3
    assert fools(result.success) and result.levels is None
    if method != "evaluate":
        assert torch.equal(rounding(result.adversarial)[others], result.adversarial[others])


def test_the_result_records_its_threat(attack, norm):
    result = attack(toys.linear(), toys.images(grid=True), eps=toys.AMPLE.get(norm, 9), steps=2)
    assert (result.norm, result.eps, result.levels) == (norm, toys.AMPLE.get(norm, 9), 256)


def test_channels_last_are_attacked_rightly_or_refused(attack, method, fools):
    model, x = toys.linear(shape=(8, 8, 3)), toys.images(shape=(8, 8, 3))
    if method in toys.PATCHES:
        with pytest.raises(yoao.InputError, match="channels first"):
            attack(model, x)
    else:
        assert fools(attack(model, x, steps=20).success)


def test_normalised_images_are_refused_until_declared(attack, fools):
    model, x = toys.linear(), toys.images()
    with pytest.raises(yoao.InputError, match="normalize="):
        attack(model, (x - 0.5) / 0.1)
    result = attack(lambda u: model(u * 0.1 + 0.5), x, normalize=(0.5, 0.1), steps=20)
    assert fools(result.success)
    assert torch.equal(result.success, toys.classes(model, result.adversarial) != result.label)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_work_follows_the_model_and_results_follow_the_inputs(attack, fools):
    model, x = toys.network().cuda(), toys.images(3000, grid=True)
    result = attack(model, x, steps=20)
    assert result.adversarial.device == x.device and fools(result.success[:10])
    fooled = toys.classes(model.cpu(), result.adversarial) != result.label
    assert fooled[result.success].all()


def test_a_budget_just_under_whole_levels_allows_one_level_fewer(attack, norm, fools):
    if norm != "linf":
        pytest.skip("Only Linf budgets count levels.")
    model, x = toys.linear(), toys.images(grid=True)
    result = attack(model, x, eps=26 / 255 - 2e-6, steps=20)
    assert fools(result.success) and (result.adversarial - x).abs().max() < 25.01 / 255
