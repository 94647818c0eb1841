"""Seeded property tests of the threat and the ray."""

import pytest
import torch

from yoao.core.norms import NORMS, dot
from yoao.core.ray import Ray
from yoao.core.threat import Threat

pytestmark = [
    pytest.mark.parametrize("norm", NORMS),
    pytest.mark.parametrize("levels", [None, 256]),
    pytest.mark.parametrize("seed", range(3)),
]


def random_threat(norm, levels, seed, **fields):
    torch.manual_seed(seed)
    x = torch.randint(-60, 316, (40, 75)).clamp(0, 255) / 255  # many entries at the bounds
    mask = torch.rand(x.shape) < 0.8 if seed else None
    return Threat(x, NORMS[norm], levels=levels, mask=mask, **fields)


def test_projection_gives_allowed_points_and_then_leaves_them(norm, levels, seed):
    eps = {"l2": 0.4, "linf": 0.031, "l1": 1.5, "l0": 6}[norm]
    threat = random_threat(norm, levels, seed, eps=eps)
    wild = threat.x + torch.randn_like(threat.x)
    points = threat.project(wild)
    assert not threat.allows(wild).any() and threat.allows(points).all()
    assert torch.equal(threat.project(points), points)
    assert (threat.distance(points) <= eps * (1 + 1e-5)).all()
    assert (threat.distance(points) >= 0.85 * eps).all()


def test_a_ray_gains_what_is_asked_or_all_that_it_can(norm, levels, seed):
    threat = random_threat(norm, levels, seed)
    gradient = torch.randn_like(threat.x) * 10.0 ** torch.randint(-6, 6, (40, 1))
    most = dot(gradient.abs(), threat.room(gradient))
    wanted = most * torch.logspace(-2, 0.3, 40)
    ray = Ray.up(gradient, threat)
    t, gain = ray.reach(wanted)
    points = ray.at(t)
    assert threat.allows(points).all()
    torch.testing.assert_close(dot(gradient, points - threat.x), gain, rtol=1e-3, atol=0)
    assert (gain >= wanted.minimum(0.999 * most)).all()
    assert (ray.gain(0.98 * t) < 1.005 * wanted)[wanted < 0.9 * most].all()


def test_no_point_as_near_gains_more_than_the_ray(norm, levels, seed):
    threat = random_threat(norm, levels, seed)
    gradient = torch.randn_like(threat.x)
    ray = Ray.up(gradient, threat)
    for _ in range(10):
        other = Ray.up(gradient + 0.5 * torch.randn_like(gradient), threat)
        rival = other.at(other.reach(torch.ones(40))[0])
        ours = ray.at(ray.reach(dot(gradient, rival - threat.x), tolerance=1e-4)[0])
        assert (threat.distance(ours) <= 1.002 * threat.distance(rival) + threat.level).all()
