"""Embeddings and pairs, against closed forms and the model's own cosines."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import runs
import toys
import yoao
from yoao.cli.app import app
from yoao.tasks import Embedding, Verification

pytestmark = pytest.mark.filterwarnings("ignore::yoao.AttackWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encoder():
    """Its rows are orthonormal, so the nearest point of a cone is at ‖e‖·sin(angle)."""
    model = toys.linear(16).requires_grad_(False)
    nn.init.orthogonal_(model[1].weight)
    model[1].bias.data = -0.5 * model[1].weight.sum(1)
    return model


@pytest.mark.parametrize("reference", ["own", "truth", "target"])
def test_tight_is_near_the_closed_form(reference):
    model, images = encoder(), toys.images(8)
    clean = model(images)
    others = clean if reference == "own" else clean + model(toys.images(8, seed=2)) / 2
    angles = F.cosine_similarity(clean, others).clamp(max=1).acos()
    cosine = 0.99 if reference == "target" else 0.5
    given = {"own": {}, "truth": {"labels": others}, "target": {"targets": others}}[reference]
    result = yoao.attack(model, images, task=Embedding(cosine), **given)
    ratios = result.distance / (clean.norm(dim=1) * (angles - math.acos(cosine)).abs().sin())
    assert result.success.all() and ratios.min() > 0.999 and ratios.max() < 1.02


@pytest.mark.parametrize("method", ["once", "fgsm", "deepfool", "adam-pgd"])
def test_a_method_that_starts_at_x_leaves_its_own_embedding(method):
    model, images = encoder(), toys.images(6, grid=True)
    result = toys.attack(method, "linf", model, images, task=Embedding(0.8))
    cosines = F.cosine_similarity(model(result.adversarial), model(images))
    assert result.success.all() and (cosines < 0.8).all()
    assert result.metrics["cosine"] == pytest.approx(float(cosines.mean()), abs=1e-5)


def test_images_serve_as_their_embeddings():
    model, images, others = encoder(), toys.images(4), toys.images(4, seed=2)
    options = {"task": Embedding(), "eps": 0.1, "steps": 8}
    for given in others, others[0]:
        by_image = yoao.attack(model, images, targets=given, **options)
        by_row = yoao.attack(model, images, targets=model(given.view(-1, 3, 8, 8)), **options)
        assert by_image.success.any()
        assert_close(by_image.adversarial, by_row.adversarial, atol=1e-3, rtol=0)


def test_what_does_not_fit_is_refused():
    model, images = encoder(), toys.images(4)
    for given, message in [
        ({"labels": torch.arange(4)}, "not classes"),
        ({"targets": torch.ones(4, 5)}, "5 features"),
        ({"targets": torch.ones(4, 3, 4, 4)}, "inputs' shape"),
        ({"labels": torch.ones(4, 16), "task": Verification(0.5)}, "partner"),
    ]:
        with pytest.raises(yoao.InputError, match=message):
            yoao.attack(model, images, **{"task": Embedding()} | given)
    with pytest.raises(yoao.InputError, match="between -1 and 1"):
        Embedding(90)
    references = model(images).index_fill(0, torch.tensor([1]), 0)
    assert yoao.attack(model, images, references, task=Embedding(), eps=0.01).status[1] == "invalid"


def some_pairs(count=12):
    images, others = toys.images(count, grid=True), toys.images(count, seed=2, grid=True)
    same = torch.arange(count) % 2 == 0
    near = images.lerp(others, torch.linspace(0.1, 0.7, count).view(-1, 1, 1, 1))
    return images, (255 * near.where(same.view(-1, 1, 1, 1), others)).round() / 255, same


def test_verification_accuracy_is_the_closed_forms():
    model, (images, partners, same) = encoder(), some_pairs(40)
    clean, truth = model(images), Verification.pairs(partners, same)
    cosines = F.cosine_similarity(clean, model(partners))
    right = (cosines > 0.6) == same
    distances = clean.norm(dim=1) * (cosines.acos() - math.acos(0.6)).abs().clamp(max=1.5).sin()
    evaluation = yoao.evaluate(model, images, truth, task=Verification(0.6), norm="l2", eps=0.25)
    holds = right & (distances > 0.25)
    assert 0.2 < holds.float().mean() < right.float().mean() < 1
    assert evaluation.clean_accuracy == pytest.approx(float(right.float().mean()))
    assert evaluation.robust_accuracy == pytest.approx(float(holds.float().mean()))
    assert evaluation.metrics == pytest.approx({
        "verification_accuracy": float(holds.float().mean()),
        "false_reject_rate": float((~holds[same]).float().mean()),
        "false_accept_rate": float((~holds[~same]).float().mean()),
    })  # fmt: skip


def save(folder, images):
    Path(folder).mkdir()
    for row, image in enumerate(images):
        to_pil_image((255 * image).round().byte()).save(f"{folder}/{row}.png")


def command(words):
    words = f"{words} --model {__file__}:encoder --out run --overwrite".split()
    assert app(words, standalone_mode=False) == 0
    rows = [row for row in runs.rows() if row["image"]]
    return rows, torch.stack([pil_to_tensor(Image.open(f"run/{r['image']}")) for r in rows]) / 255


@pytest.mark.parametrize("header", ["", "same;left;right\n"])
def test_pairs_come_from_a_table(header):
    images, partners, same = some_pairs(4)
    save("a", images), save("b", partners)
    cells = [("a/0.png", f"b/{row}.png", "yes" if same[row] else "0") for row in range(4)]
    lines = [";".join((row[2], *row[:2])) if header else ",".join(row) for row in cells]
    Path("pairs.csv").write_text(header + "\n".join(lines))
    data = yoao.load_data("pairs.csv", task=Verification(0.6)).read(slice(4))
    assert data.inputs.equal(images[[0] * 4])
    assert data.labels.equal(Verification.pairs(partners, same))
    Path("pairs.csv").write_text(header + "\n".join(lines).replace("yes", "maybe"))
    with pytest.raises(yoao.InputError, match="is no pair"):
        yoao.load_data("pairs.csv", task=Verification(0.6))


def test_the_commands_files_have_the_cosines_that_it_reports():
    model, (images, partners, same) = encoder(), some_pairs(4)
    save("a", images), save("b", partners)
    Path("pairs.csv").write_text("".join(f"a/{n},b/{n},{int(same[n])}\n" for n in range(4)))
    np.save("b.npy", model(partners).numpy())
    np.savez("a.npz", images=(255 * images).round().byte().numpy(), labels=np.arange(4))
    for words, others in [
        ("embedding --data a.npz --targets b.npy --task-option cosine=0.999", partners),
        ("embedding --data a --labels b.npy --task-option cosine=-0.5", partners),
        ("embedding --data a --targets b/1.png", partners[[1] * 4]),
        ("embedding --data a --targets b --task-option cosine=0.999", partners),
        ("embedding --data a --labels b --task-option cosine=-0.5", partners),
        ("verification --data pairs.csv --task-option cosine=0.6", partners),
    ]:
        rows, saved = command(f"attack --eps 16/255 --steps 5 --task {words}")
        places = [int(Path(row["id"]).stem[-1]) for row in rows]
        cosines = F.cosine_similarity(model(saved), model(others[places]))
        assert [float(row["cosine"]) for row in rows] == pytest.approx(cosines.tolist(), abs=1e-4)
        shown = "Compared with" in Path("run/report.html").read_text()
        assert len(rows) > 2 and shown == (".npy" not in words)
