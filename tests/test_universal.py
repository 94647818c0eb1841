"""`yoao.universal` and `yoao universal`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import toys
import yoao
from runs import results, rows, summary
from yoao.training.universal import STEPS_INSIDE, Fitter


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_best_perturbation_of_a_linear_model(norm):
    model, eps = toys.linear(classes=2), {"linf": 0.02, "l2": 0.2}[norm]
    v = yoao.universal(model, toys.images(300), norm=norm, eps=eps, targets=1).perturbation
    w = (model[-1].weight[1] - model[-1].weight[0]).detach()
    assert v.flatten() @ w > 0.8 * eps * w.norm(toys.DUALS[norm])


@pytest.mark.parametrize("method", ["gradient", *STEPS_INSIDE])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 10 / 255), ("l2", 0.4)])
def test_the_rate_is_that_of_the_returned_perturbation(method, norm, eps):
    model, x, test = toys.linear(), toys.images(60, grid=True), toys.images(200, seed=2, grid=True)
    state = torch.get_rng_state()
    fitted = yoao.universal(model, x, norm=norm, eps=eps, method=method, test=test)
    changed = toys.classes(model, fitted.apply(test)) != toys.classes(model, test)
    assert fitted.fooling_rate == pytest.approx(float(changed.float().mean()), abs=0.006)
    assert fitted.fooling_rate > 1.3 * fitted.noise_rate > 0 and fitted.count == 200
    levels = fitted.perturbation * 255
    torch.testing.assert_close(levels, levels.round(), rtol=0, atol=1e-4)
    assert toys.size(fitted.perturbation[None], norm) <= eps * 1.0001
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("method", ["gradient", "once"])
def test_a_target(method):
    model, x = toys.linear(), toys.images(200)
    fitted = yoao.universal(model, x, eps=0.1, targets=3, method=method)
    assert fitted.fooling_rate > 0.8 and fitted.count < 40
    assert (toys.classes(model, fitted.apply(x)) == 3).float().mean() > 0.8


def test_a_stopped_fit_goes_on_to_the_same_perturbation(command, monkeypatch):
    batch, steps = Fitter._batch, []

    def interrupted(self):
        steps.append(self.done)
        if len(steps) == 250:
            raise KeyboardInterrupt
        return batch(self)

    command("--eps", "0.2", "--norm", "l2", name="universal", out="whole")
    monkeypatch.setattr(Fitter, "_batch", interrupted)
    statuses = [command("--eps", "0.2", "--norm", "l2", name="universal")[0] for _ in range(2)]
    assert statuses == [130, 0] and steps[250] == 200
    assert results("run") == results("whole")


def test_the_command_saves_what_it_scored_and_applies_it_elsewhere(command):
    assert command("--eps", "20/255", name="universal")[0] == 0
    assert (summary()["count"], summary()["fitted_on"]) == (4, 16)
    assert Image.open("run/perturbation.png").size == (8, 8)
    assert command("--eps", "20/255", name="universal")[0] == 0
    given = "--perturbation", "run/perturbation.npy"
    assert command(*given, name="universal", model="toys:linear", out="other")[0] == 0
    x = toys.images(20, grid=True)
    moved = x + torch.tensor(np.load("run/perturbation.npy"))
    changed = toys.classes(toys.linear(), moved) != toys.classes(toys.linear(), x)
    assert summary("other")["fooling_rate"] == pytest.approx(float(changed.float().mean()))
    for folder in "run", "other":
        fooled = [row for row in rows(folder) if row["status"] == "fooled"]
        saved = torch.stack([to_tensor(Image.open(Path(folder, row["image"]))) for row in fooled])
        torch.testing.assert_close(saved, moved[[int(row["id"]) for row in fooled]])
    np.save("wide.npy", np.full((3, 8, 9), 0.01))
    status, printed = command("--perturbation", "wide.npy", name="universal", out="bad")
    assert status == 2 and "(3, 8, 9)" in printed and not Path("bad").exists()
