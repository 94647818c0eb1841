"""What callers hand to `attack`: right results where there are any, and clear errors."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import toys
import yoao

MEAN, STD = (0.4, 0.5, 0.6), (0.1, 0.2, 0.3)
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def standardized(x):
    return (x - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": standardized(toys.images())}, r"span -1\.\d+ to 3\.\d+.*normalize="),
        ({"images": toys.images() * 255}, "bounds"),
        ({"images": (toys.images() * 255).byte()}, "images / 255"),
        ({"images": toys.images(shape=(1, 8, 8))}, r"shape \(\d+, 1, 8, 8\)"),
        ({"images": toys.images()[:0]}, "at least one input"),
        ({"images": "photos/"}, "load_data"),
        ({"images": TensorDataset(toys.images()[:0])}, "empty"),
        ({"labels": [0, 1]}, "2 labels"),
        ({"labels": torch.eye(11)}, "one-hot"),
        ({"labels": [7] * 11}, "label 7.* 5 classes"),
        ({"labels": [-1] * 11}, "whole numbers from 0"),
        ({"norm": "linf", "eps": 8}, "8/255"),
        ({"eps": "eight"}, "eps must be"),
        ({"eps": -1}, "eps must be"),
        ({"eps": "1e99999999"}, "eps must be"),
        ({"eps": "1/1e-99999999"}, "eps must be"),
        ({"eps": 10**400}, "eps must be"),
        ({"eps": torch.ones(192)}, "one number"),
        ({"eps": 8 / 255}, "meant in linf, but the norm of once is l2"),
        ({"seed": 10**23}, "seed is too large"),
        ({"steps": 10**23}, "steps is too large"),
        ({"norm": "l2", "eps": 0.001, "levels": 256}, "under one grey level"),
        ({"method": "onse"}, "choose from once"),
        ({"norm": "l3"}, "choose from l2"),
        ({"steps": 0}, "steps must be"),
        ({"stepz": 3}, "no option 'stepz'"),
        ({"method": "yoao", "targets": 1}, "no targeted form"),
        ({"targets": 5}, "target 5.* 5 classes"),
        ({"targets": [1, 2]}, "2 targets for 11"),
        ({"confidence": 95}, "such as 0.95"),
        ({"mask": torch.ones(5, 5)}, "does not fit"),
        ({"mask": torch.ones(12, 3, 8, 8)}, "does not fit"),
        ({"mask": torch.full((8, 8), 0.5)}, "True and False"),
        ({"normalize": ((0, 0), (1, 1))}, "3 channels"),
        ({"bounds": (1, 0)}, "bounds must be"),
        ({"bounds": None, "levels": 256}, "needs a range"),
        ({"precision": "half"}, "precision"),
        ({"model": "timm:resnet18"}, "load_model"),
        ({"model": toys.in_numpy(toys.linear())}, "no gradient"),
        ({"model": nn.Sequential(toys.linear(), nn.Sigmoid())}, "multi-label"),
        ({"model": lambda x: nn.functional.normalize(x.flatten(1) - 0.5)}, "embedding"),
        ({"substitute": toys.linear(classes=3)}, "substitute has 3 classes"),
        ({"normalize": (torch.inf, 1)}, "finite"),
        ({"model": lambda x: x.flatten(1)[:, :1]}, "two logits"),
        ({"model": lambda x: (x.flatten(1), x.flatten(1))}, "one tensor of logits"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.attack(**{"model": toys.linear(), "images": toys.images()} | changes)


def test_declared_normalisation_keeps_distances_in_pixels():
    model, x = toys.linear(), toys.images()
    declared = yoao.attack(model, x, normalize=(MEAN, STD))
    built_in = yoao.attack(lambda pixels: model(standardized(pixels)), x)
    torch.testing.assert_close(declared.adversarial, built_in.adversarial)


def test_accuracy_near_chance_is_flagged():
    model, x = toys.linear(), toys.images(200)
    with pytest.warns(yoao.AttackWarning, match="clean inputs right.*normalised exactly once"):
        yoao.attack(model, x, torch.arange(200) % 5)


@pytest.mark.filterwarnings("ignore:The model gets only")
@pytest.mark.parametrize(
    ("trained_on", "declared", "named"),
    [
        (lambda x: (x - 0.5) / 0.5, None, r"normalize=\(\(0.5,\)"),
        (lambda x: (x - IMAGENET[0]) / IMAGENET[1], None, "ImageNet normalisation; give"),
        (lambda x: x * IMAGENET[1] + IMAGENET[0], None, "twice"),
        (lambda x: x, (0.4, 0.2), "declared normalisation undone"),
        (lambda x: x.flip(1), None, "red and blue"),
    ],
)
def test_a_wrong_normalisation_is_named(trained_on, declared, named):
    model, x = toys.linear(classes=10), 0.4 * toys.images(128)
    model[-1].bias.data = -model[-1].weight.data @ trained_on(x).flatten(1).mean(0)
    y = toys.classes(model, trained_on(x))
    with pytest.warns(yoao.AttackWarning, match=named):
        yoao.attack(model, x, y, normalize=declared)


def test_pixels_in_other_units_than_the_bounds_are_flagged():
    with pytest.warns(yoao.AttackWarning, match="between 0 and 1, but the bounds"):
        yoao.attack(toys.linear(), toys.images(), bounds=(0, 255))


@pytest.mark.filterwarnings("ignore:.*keeps the order")
def test_confidence_is_the_models_own_behind_a_head():
    model, x = toys.linear(), toys.images()

    def squashed(u):
        return (8 * model(u)).tanh()

    result = yoao.attack(squashed, x)
    torch.testing.assert_close(result.clean_confidence, squashed(x).softmax(1).amax(1))
    torch.testing.assert_close(result.confidence, squashed(result.adversarial).softmax(1).amax(1))


@pytest.mark.filterwarnings("ignore:.*keeps the order")
def test_a_tie_from_saturation_is_decided_as_the_model_decides_it():
    model, x = toys.linear(), toys.images(40)

    def saturated(u):
        return (100 * model(u)).tanh()

    result = yoao.attack(saturated, x, method="tight")
    assert (toys.classes(saturated, x) != toys.classes(model, x)).any()
    assert torch.equal(result.clean_class, toys.classes(saturated, x))
    assert torch.equal(result.predicted, toys.classes(saturated, result.adversarial))


def test_a_train_method_that_is_no_mode_switch_is_never_called():
    class Trainer(nn.Sequential):
        def train(self, trainer=None):
            raise AssertionError("a training job began")

    model = nn.Sequential(Trainer(toys.network().train()))
    assert yoao.attack(model, toys.images()).success.all()
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("method", ["apgd", "square"])
def test_without_an_early_stop_every_step_is_taken(method):
    model, x = toys.linear(), toys.images()
    early, whole = (
        yoao.attack(model, x, method=method, eps=0.1, steps=30, early_stop=stop)
        for stop in (True, False)
    )
    assert early.steps.min() < 30 == whole.steps.min() and whole.success[early.success].all()
    assert whole.confidence.mean() > early.confidence.mean()


def test_a_fraction_is_not_its_rounded_decimal():
    model, x = toys.linear(), toys.images(grid=True)
    sizes = [
        (yoao.attack(model, x, method=whole_range, norm="linf", eps=eps).adversarial - x).max()
        for eps in ("8/255", 8 / 255, 0.031)
    ]
    assert [round(255 * float(size)) for size in sizes] == [8, 8, 7]


def whole_range(model, images, labels):
    model(images)
    return images + 1


def test_a_users_function_is_counted_and_not_believed():
    model, x = toys.linear(), toys.images()

    def sign_step(model, images, labels, length):
        images.requires_grad_()
        (gradient,) = torch.autograd.grad(
            nn.functional.cross_entropy(model(images), labels), images
        )
        result = images + length * gradient.sign()
        result[0], result[1] = torch.nan, images[1]
        return result

    with pytest.warns(yoao.AttackWarning, match="not finite"):
        result = yoao.attack(model, x, method=sign_step, norm="linf", eps=0.1, length=0.5)
    assert result.status == ["invalid", "not_fooled"] + ["fooled"] * 9
    assert (result.backwards == 1).all() and result.adversarial.isfinite().all()
    torch.testing.assert_close(result.distance[2:], torch.full((9,), 0.1))


def test_every_kind_of_data_gives_the_same_result():
    model, x = toys.linear(), toys.images(1100)
    y = toys.classes(model, x)
    expected = yoao.attack(model, x, y)
    pairs = TensorDataset(x, y)
    state = torch.get_rng_state()
    for data in pairs, TensorDataset(x), DataLoader(pairs, batch_size=7), x.numpy():
        assert torch.equal(yoao.attack(model, data).adversarial, expected.adversarial)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_error_in_the_users_data_set_is_not_hidden():
    class Broken(TensorDataset):
        def __getitem__(self, index):
            raise KeyError("theirs")

    with pytest.raises(KeyError, match="theirs"):
        yoao.attack(toys.linear(), Broken(toys.images()))


def test_the_grid_is_used_when_inputs_miss_it_by_rounding_alone():
    model = toys.linear()
    x = (toys.images(grid=True) * 255).round() * (1 / 255)
    changes = (yoao.attack(model, x).adversarial - x) * 255
    torch.testing.assert_close(changes, changes.round(), rtol=0, atol=1e-3)
    assert ((changes == 0) | (changes.abs() > 0.5)).all()


def test_inputs_off_the_grid_can_be_brought_onto_it():
    result = yoao.attack(toys.linear(), toys.images(), levels=256)
    assert result.success.all()
    assert torch.equal((result.adversarial * 255).round() / 255, result.adversarial)


@pytest.mark.parametrize(
    ("method", "norm"),
    [("once", "l2"), ("once", "linf"), ("tight", "l2"), ("tight", "linf"), ("tight", "l1")],
)
def test_unbounded_features(method, norm):
    model, x = toys.linear(classes=2, shape=(20,)), 30 * toys.images(shape=(20,)) - 10
    result = yoao.attack(model, x, method=method, norm=norm, bounds=None)
    ratio = result.distance / toys.exact_distance(model, x, norm)
    assert ratio.min() >= 1 and ratio.max() < 1.03


def test_one_unbounded_feature_is_enough():
    model, x = toys.linear(shape=(20,)), 30 * toys.images(shape=(20,)) - 10
    assert (yoao.attack(model, x, method="tight", norm="l0", bounds=None).distance == 1).all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: (z, z.sum(1)),
        lambda z: {"logits": z, "features": z},
        lambda z: namedtuple("Output", "logits aux")(z, z),
        lambda z: 1000 * z,
        lambda z: z.log_softmax(1),
        lambda z: nn.functional.pad(z, (0, 20), value=-1e9),
        lambda z: nn.functional.pad(z, (0, 1), value=-torch.inf),
    ],
)
def test_outputs_with_the_same_decisions_give_the_same_distances(wrap):
    model, x = toys.linear(), toys.images()
    result = yoao.attack(lambda inputs: wrap(model(inputs)), x)
    torch.testing.assert_close(result.distance, yoao.attack(model, x).distance, rtol=0.03, atol=0)


def test_probabilities_are_noticed():
    model, x = toys.linear(), toys.images()
    with pytest.warns(yoao.AttackWarning, match="probabilities"):
        result = yoao.attack(lambda u: (50 * model(u)).softmax(1), x, method="deepfool")
    assert (result.distance < 1.03 * toys.exact_distance(model, x, "l2") + 2e-4).all()


def test_a_randomised_model_is_flagged_and_seeded():
    model, x = toys.linear(), toys.images()

    def run(seed):
        with pytest.warns(yoao.AttackWarning, match="random numbers"):
            return yoao.attack(lambda u: model(u + 0.01 * torch.randn_like(u)), x, seed=seed)

    assert torch.equal(run(1).adversarial, run(1).adversarial)
    assert not torch.equal(run(1).adversarial, run(2).adversarial)


def test_modules_inside_a_function_are_put_in_evaluation_mode_and_back():
    model, x = toys.network(), toys.images()
    expected = yoao.attack(model, x)
    statistics = model[1].running_mean.clone()
    model.train()
    result = yoao.attack(lambda inputs: model(inputs), x)
    torch.testing.assert_close(result.distance, expected.distance, rtol=0.02, atol=0)
    assert torch.equal(model[1].running_mean, statistics)
    assert all(module.training for module in model.modules())


def test_modes_are_restored_after_an_exception():
    model = toys.network().train()
    model[1].eval()
    modes = [module.training for module in model.modules()]
    with pytest.raises(yoao.InputError):
        yoao.attack(model, toys.images(), [9] * 11)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("reshape", [torch.squeeze, lambda z: z[:, :, None, None]])
@pytest.mark.parametrize("batch_size", [1, 10])
def test_logits_with_a_missing_or_spare_axis(reshape, batch_size):
    model, x = toys.linear(), toys.images()
    assert yoao.attack(lambda u: reshape(model(u)), x, batch_size=batch_size).success.all()


def test_a_nan_in_the_gradient_is_reported_and_never_returned():
    model, x = toys.linear(), toys.images()
    x[:4, 0, 0, 0] = 0
    with pytest.warns(yoao.AttackWarning, match="4 of 11 inputs had a zero or non-finite gradient"):
        result = yoao.attack(lambda u: model(u.sqrt()), x)
    assert result.success.all() and result.adversarial.isfinite().all()


@pytest.mark.parametrize("method", ["fgsm", "bim", "pgd", "mifgsm", "apgd"])
def test_very_confident_logits_do_not_stop_the_cross_entropy(method):
    model = toys.linear()
    assert yoao.attack(
        lambda u: 1e4 * model(u), toys.images(), method=method, eps=0.1
    ).success.all()


@pytest.mark.parametrize("method", ["ffgsm", "pgd", "apgd", "square", "onepixel", "pixle"])
def test_the_seed_decides_a_random_method(method):
    model, x = toys.linear(), toys.images()
    a, b, c = (yoao.attack(model, x, method=method, seed=seed).adversarial for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_a_model_built_in_inference_mode_is_named():
    with torch.inference_mode(), pytest.raises(yoao.InputError, match="outside that block"):
        yoao.attack(toys.linear(), toys.images())


def test_a_budget_of_the_whole_range_is_questioned_once():
    with pytest.warns(yoao.AttackWarning, match="write 1/255") as notes:
        yoao.attack(toys.linear(), toys.images(), norm="linf", eps=1)
    assert len(notes) == 1
