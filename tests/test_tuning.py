"""The tuned path keeps the model's function, and never has the last word."""

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import toys
import yoao
from yoao.attacks import METHODS
from yoao.core import fitting
from yoao.core.smoothing import Smoothing
from yoao.core.tuning import Recorder, TunedView
from yoao.tasks.classification.classifier import Classifier


@pytest.fixture
def always_tune(monkeypatch):
    monkeypatch.setattr(fitting, "WORTH_TUNING_BYTES", 0)


def view_of(model, x):
    with torch.no_grad(), Recorder() as recorder:
        model(x)
    return TunedView(recorder, half=False)


def output_and_gradient(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    return output.detach(), torch.autograd.grad(output.square().sum(), x)[0]


class Wired(nn.Module):
    """A convolution and a batch norm, connected as `wiring` says."""

    def __init__(self, wiring):
        super().__init__()
        parts = toys.network()
        self.conv, self.norm, self.wiring = parts[0], parts[1], wiring
        self.eval()

    def forward(self, x):
        return self.wiring(self, x).flatten(1)[:, ::50]


def batch_norms_run(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return sum(event.name == "aten::batch_norm" for event in profile.events())


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "regnetx_002"])
def test_published_architectures_are_folded_whole(name):
    torch.manual_seed(0)
    model, x = timm.create_model(name, num_classes=7).double(), torch.rand(8, 3, 32, 32).double()
    model(x)  # moves the running statistics away from their defaults
    expected = output_and_gradient(model.eval(), x)
    with view_of(model, x).applied(x.device):
        torch.testing.assert_close(output_and_gradient(model, x), expected)
        assert batch_norms_run(model, x) == 0


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.norm(h := m.conv(x)) + h,
        lambda m, x: torch.cat([m.norm(h := m.conv(x)), h], 1),
        lambda m, x: m.norm(m.conv(x)) + m.conv(1 - x),
        lambda m, x: m.norm(m.conv(x).relu_()),
        lambda m, x: m.norm(m.conv(x)) * m.norm(m.conv(x).flip(1)),
    ],
)
def test_what_cannot_be_folded_keeps_its_function(wiring):
    model, x = Wired(wiring), toys.images()
    expected = output_and_gradient(model, x)
    with view_of(model, x).applied(x.device):
        torch.testing.assert_close(output_and_gradient(model, x), expected, rtol=1e-4, atol=1e-4)


def test_a_branch_that_tuning_did_not_see_falls_back_to_the_model(always_tune):
    model = Wired(lambda m, x: m.norm(m.conv(x)) if len(x) <= 2 else m.norm(m.conv(x) + 0))
    x = toys.images(100)
    result = yoao.attack(model, x)
    assert result.success.all() and torch.equal(result.clean_class, toys.classes(model, x))


def test_tuning_does_not_change_the_result(monkeypatch):
    model, x = toys.network(), toys.images(100)
    plain = yoao.attack(model, x, method="deepfool")
    monkeypatch.setattr(fitting, "WORTH_TUNING_BYTES", 0)
    tuned = yoao.attack(model, x, method="deepfool", precision="full")
    torch.testing.assert_close(tuned.distance, plain.distance, rtol=1e-2, atol=1e-5)
    assert tuned.forwards.sum() > plain.forwards.sum()  # the view was checked


def test_a_small_job_pays_only_for_the_test_that_answers_repeat():
    assert yoao.attack(toys.network(), toys.images(1), method="yoao-released").forwards == 4


@pytest.mark.parametrize("count", [1, 8])
def test_a_few_large_inputs_are_not_worth_tuning(count):
    shape = 3, 128, 128
    result = yoao.attack(toys.linear(shape=shape), toys.images(count, shape), method="fgsm")
    assert result.forwards.tolist() == [4, 4, 3, 3, 2, 2, 2, 2][:count]


@pytest.mark.parametrize(("method", "norm"), toys.METHODS_AND_NORMS)
@pytest.mark.parametrize("precision", ["auto", "full"])
def test_verdicts_hold_after_a_search_in_bfloat16(
    always_tune, monkeypatch, method, norm, precision
):
    monkeypatch.setattr(fitting, "has_fast_bfloat16", lambda device: True)
    model, x, formats = toys.network(), toys.images(150, grid=True), set()
    model[-2].register_forward_hook(lambda module, inputs, output: formats.add(output.dtype))
    result = toys.attack(method, norm, model, x, steps=30, precision=precision)
    assert (torch.bfloat16 in formats) == (precision == "auto" and METHODS[method].gradients > 0)
    assert torch.equal(result.clean_class, toys.classes(model, x))
    assert torch.equal(result.success, toys.classes(model, result.adversarial) != result.label)
    assert result.success.float().mean() > (0.97 if method in toys.MINIMAL else 0.1)


def test_the_batch_is_halved_when_memory_runs_out():
    model, x = toys.linear(), toys.images(40)

    def cramped(inputs, room=5):
        if len(inputs) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(inputs)

    torch.testing.assert_close(
        yoao.attack(cramped, x).distance, yoao.attack(model, x).distance, rtol=1e-2, atol=0
    )
    with pytest.raises(yoao.InputError, match="single input"):
        yoao.attack(lambda inputs: cramped(inputs, room=0), x)


@pytest.mark.parametrize("count", [3, 200])
def test_a_model_that_cannot_take_channels_last_or_changes_its_input(count):
    model = Wired(lambda m, x: m.conv(x.sub_(0.5)).view(len(x), -1))
    x = toys.images(count)
    result = yoao.attack(model, x)
    assert torch.equal(x, toys.images(count))
    assert (toys.classes(model, result.adversarial.clone()) != result.label).all()


def test_smoothing_changes_gradients_but_not_values():
    model, x = toys.network(), toys.images()
    output, gradient = output_and_gradient(model, x)
    with Smoothing(1.0, len(x)):
        wide = output_and_gradient(model, x)
    with Smoothing(1e-7, len(x)):
        narrow = output_and_gradient(model, x)
    assert torch.equal(wide[0], output) and not torch.allclose(wide[1], gradient, atol=1e-3)
    torch.testing.assert_close(narrow[1], gradient)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("wrap", [torch.jit.script, torch.compile, nn.DataParallel])
def test_wrapped_modules(always_tune, wrap):
    model, x = toys.network(), toys.images(80)
    assert yoao.attack(wrap(model), x).success.all()


@pytest.mark.parametrize("method", ["once", "deepfool"])
@pytest.mark.parametrize("count", [5, 100])
def test_a_checkpointed_model(always_tune, method, count):
    network, x = toys.network(), toys.images(count)
    network[2].inplace = False
    result = yoao.attack(lambda u: checkpoint(network, u, use_reentrant=False), x, method=method)
    ratio = result.distance / yoao.attack(network, x, method=method).distance
    assert result.success.all() and ratio.median() < 1.1


@pytest.mark.parametrize("flatten", [torch.flatten, lambda z, _: z.view(len(z), -1)])
def test_only_a_batch_that_repays_it_is_reordered(flatten):
    seen, x = [], toys.images(40)
    model = Wired(lambda m, u: flatten(m.conv(u), 1)[:, :5] + m.wide(u).mean((2, 3))[:, :5])
    model.wide = nn.Conv2d(3, 1000, 7)  # 766 times the entries of an input
    model.register_forward_pre_hook(lambda _, u: seen.append((len(u[0]), u[0].is_contiguous())))
    classifier = Classifier(model, None, x.device)
    with classifier.borrowed(0):
        torch.testing.assert_close(classifier(x[:1]), classifier(x)[:1])
    assert seen[:2] == [(1, True), (40, False)]


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(), nn.ReLU(inplace=True), nn.GELU(), nn.GELU("tanh"), nn.SiLU(inplace=True),
        nn.Mish(), nn.Hardswish(inplace=True), nn.LeakyReLU(0.2, inplace=True), nn.ReLU6(),
        nn.PReLU(), nn.ELU(), nn.SELU(), nn.CELU(), nn.Softplus(2), nn.Tanh(),
    ],
    ids=str,
)  # fmt: skip
def test_each_activation_gets_its_secant_slope(activation):
    z = torch.randn(3, 50, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[1], [2], [5]]
    )
    w = 0.25 * z.abs().mean(1, keepdim=True)
    with Smoothing(0.5, len(z)):
        output = activation((leaf := z.clone().requires_grad_()).clone())
    slope = (activation(z + w) - activation(z - w)) / (2 * w)
    assert torch.equal(output, activation(z.clone()))
    torch.testing.assert_close(torch.autograd.grad(output.sum(), leaf)[0], slope)
