"""A task that is no classification, taken from the manual, under every method."""

import re
from pathlib import Path

import pytest
import torch

import toys
import yoao

PAGE = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
(SOURCE,) = re.findall(r"^```python\n(# src/yoao/tasks/drift.py.*?)^```", PAGE, re.M | re.S)
exec(SOURCE, NAMES := {"__name__": __name__})
Drift = NAMES["Drift"]


@pytest.mark.parametrize(("method", "norm"), toys.METHODS_AND_NORMS)
def test_every_method_tells_the_truth_of_a_new_task(method, norm):
    model, x = toys.linear(), toys.images(grid=True)
    result = toys.attack(method, norm, model, x, task=Drift(0.05), steps=20)
    moved = (model(result.adversarial) - model(x)).amax(1)
    assert torch.equal(result.success, moved > 0.05)
    assert result.success.all() or method in ("onepixel", "pixle", "yoao-released", "square")
    assert (result.predicted == -1).all()


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_the_distance_of_a_new_task_is_the_closed_forms(norm):
    model, x = toys.linear(), toys.images()
    exact = 0.05 / model[-1].weight.detach().norm(p=toys.DUALS[norm], dim=1).max()
    result = yoao.attack(model, x, task=Drift(0.05), method="deepfool", norm=norm)
    assert (result.distance >= exact).all() and (result.distance < 1.02 * exact + 2e-4).all()


def test_what_a_task_of_ones_own_cannot_have_is_refused(tmp_path):
    for options, cause in {"out": "run folder", "cache": "classifiers only"}.items():
        with pytest.raises(yoao.InputError, match=cause):
            yoao.attack(toys.linear(), toys.images(), task=Drift(1), **{options: tmp_path})
