"""The paper's baselines against their peers, on real models."""

import math

import pytest
import torch

import measure
import peers
import toys
import yoao
import zoo

pytestmark = pytest.mark.real
EXACT = {"precision": "full", "levels": None}


@pytest.mark.parametrize(
    ("method", "peer"),
    [("fgsm", "FGSM"), ("bim", "BIM"), ("mifgsm", "MIFGSM"), ("pifgsmpp", "PIFGSMPP")],
)
def test_a_deterministic_method_gives_the_peers_images(method, peer):
    model, x, y = zoo.correctly_classified(zoo.resnet4b, 50)
    theirs = peers.torchattacks(peer)(model, x, y)
    ours = yoao.attack(model, x, y, method=method, **EXACT).adversarial
    # Rounding can flip the sign of a gradient near zero, and later steps then drift apart.
    assert ((ours - theirs).abs() < 1e-6).flatten(1).all(1).float().mean() > 0.8


SMALL = 2 / 255


@pytest.mark.parametrize(
    ("options", "peer"),
    [
        (
            {"method": "ffgsm", "eps": SMALL},
            peers.torchattacks("FFGSM", eps=SMALL, alpha=1.25 * SMALL),
        ),
        ({"method": "pgd", "eps": SMALL}, peers.torchattacks("PGD", eps=SMALL, alpha=SMALL / 4)),
        (
            {"method": "pgd", "norm": "l2", "eps": 0.5},
            peers.torchattacks("PGDL2", eps=0.5, alpha=0.1),
        ),
        ({"method": "apgd", "eps": 2 * SMALL}, peers.torchattacks("APGD", eps=2 * SMALL)),
        (
            {"method": "apgd", "norm": "l2", "loss": "dlr"},
            peers.torchattacks("APGD", norm="L2", eps=0.5, loss="dlr"),
        ),
        (
            {"method": "apgd", "eps": SMALL, "loss": "targeted"},
            peers.torchattacks("APGDT", eps=SMALL),
        ),
        (
            {"method": "apgd", "norm": "l1", "eps": 5, "steps": 50},
            peers.autoattack_apgd(norm="L1", eps=5, n_iter=50),
        ),
        ({"method": "square", "steps": 200}, peers.torchattacks("Square", n_queries=200)),
        (
            {"method": "square", "norm": "l2", "eps": 2, "steps": 200},
            peers.torchattacks("Square", norm="L2", eps=2, n_queries=200),
        ),
        ({"method": "onepixel"}, peers.torchattacks("OnePixel")),
        ({"method": "pixle", "steps": 2}, peers.torchattacks("Pixle", restarts=2)),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_a_random_method_fools_as_many_as_the_peer(options, peer):
    model, x, y = zoo.correctly_classified(zoo.resnet4b, 200)
    torch.manual_seed(0)
    theirs = toys.classes(model, peer(model, x, y).detach()) != y
    ours = yoao.attack(model, x, y, **options, **EXACT).success
    assert 0.02 < theirs.float().mean() < 0.98  # or the comparison could not fail
    # A sign test on the images where the two disagree.
    assert abs(int(ours.sum() - theirs.sum())) <= 1 + 3 * math.sqrt((ours != theirs).sum())


def test_sparsefool_is_as_sparse_as_the_peer():
    model, x, y = zoo.correctly_classified(zoo.resnet4b, 40)
    theirs = measure.score(model, x, peers.torchattacks("SparseFool")(model, x, y), y, "l0")
    ours = yoao.attack(model, x, y, method="sparsefool", **EXACT)
    assert ours.success.float().mean() >= theirs["success"]
    assert ours.distance.median() <= 1.1 * theirs["median"]
