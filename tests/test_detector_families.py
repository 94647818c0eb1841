"""torchvision's and transformers' real classes, attacked and trained."""

import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torchvision import models, tv_tensors
from torchvision.ops import box_iou
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import detectors
import toys
import yoao
import zoo
from scenes import digit_scenes, small_fcos
from yoao.core.smoothing import Smoothing
from yoao.data.coco import Annotation
from yoao.models.detectors import adapted, log_odds_of_softmax
from yoao.training.detectors import BatchLoss

FAMILIES = "FasterRCNN", "RetinaNet", "FCOS", "SSD"
TRANSFORMERS = "Detr", "ConditionalDetr", "Yolos"
IMAGES = [toys.images(1, (3, *size), grid=True)[0] for size in ((40, 56), (60, 44))]
TRUTH = [{"boxes": [[4, 4, 24, 28], [9, 9, 9, 20]], "labels": [1, 2]}, {"boxes": [], "labels": []}]


@pytest.fixture(params=[*FAMILIES, *TRANSFORMERS])
def model(request, tmp_path):
    if request.param in FAMILIES:
        return detectors.of_family(request.param)
    return yoao.load_model(detectors.from_transformers(request.param, tmp_path))


@torch.no_grad()
def usual_answer(model, image):
    """By the library's own documented calls."""
    if not hasattr(model, "processor"):
        return model([image])[0]
    inputs = model.processor(to_pil_image((255 * image).round().byte()), return_tensors="pt")
    return model.processor.post_process_object_detection(
        model.network(**inputs), 0, [image.shape[1:]]
    )[0]


def test_each_detection_is_one_of_the_candidates(model):
    with torch.no_grad():
        answers = adapted(model)(IMAGES)
    for found in answers:
        scores = found["candidate_logits"].sigmoid()[:, found["labels"]].T
        same = (scores - found["scores"][:, None]).abs() < 1e-5
        assert len(same) and same.any(1).all()
        first = found["scores"].argmax()
        gaps = (found["candidate_boxes"][same[first]] - found["boxes"][first]).abs().amax(1)
        assert gaps.min() < 1e-3


@pytest.mark.parametrize("goal", ["untargeted", "vanish", "mislabel"])
def test_a_success_holds_in_the_usual_pipeline(model, goal):
    clean, before = usual_answer(model, IMAGES[0]), copy.deepcopy(model.state_dict())
    top = clean["scores"].argmax()
    threshold = 0.97 * float(clean["scores"][top])
    done = yoao.detect(
        model, IMAGES[:1], goal=goal, box="top", threshold=threshold, eps=0.3, steps=20
    )
    after = usual_answer(model, done.adversarial[0])
    for ours, theirs in (done.before[0], clean), (done.after[0], after):
        torch.testing.assert_close(
            ours["scores"].sort().values, theirs["scores"].sort().values, atol=1e-4, rtol=0
        )
    there = (after["scores"] > threshold) & (
        box_iou(clean["boxes"][top, None], after["boxes"])[0] > 0.5
    )
    if done.success[0]:
        assert goal != "mislabel" or (after["labels"][there] != clean["labels"][top]).any()
        assert done.objects_left == 0
    assert done.success[0] or goal == "mislabel"
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("recipe", ["once", "pgd"])
def test_training_takes_any_sizes_and_empty_images(model, recipe):
    before = copy.deepcopy(model.state_dict())
    options = {"steps": 2} if recipe == "pgd" else {}
    done = yoao.train(
        model, IMAGES * 3, TRUTH * 3, recipe=recipe, eps=0.03, epochs=2, batch_size=2, **options
    )
    after = model.state_dict()
    assert any(not torch.equal(after[name], weight) for name, weight in before.items())
    # The attack's passes leave the statistics alone: there were four training passes.
    assert all(count <= 4 for name, count in after.items() if name.endswith("batches_tracked"))
    assert not any(module.training for module in model.modules())
    assert isinstance(done.evaluation, yoao.Detection) and "map_attacked" in done.history[0]


def test_a_detectors_own_random_draws_do_not_multiply_the_passes():
    model, passes = detectors.faster_rcnn(), []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs) == 2))
    yoao.train(model, IMAGES * 3, TRUTH * 3, eps=0.03, epochs=1, batch_size=5)
    assert sum(passes) == 4  # a gradient, two trials, and the training pass


@pytest.mark.parametrize("attention", [False, True])
def test_softened_attention_keeps_the_values_and_sees_hidden_tokens(attention):
    query, keys = torch.full((1, 1, 1, 1), 30.0), torch.tensor([1.0, 0]).view(1, 1, 2, 1)
    values = torch.tensor([2.0, 5]).view_as(keys).requires_grad_()
    with Smoothing(1.0, 1, attention):
        output = torch.nn.functional.scaled_dot_product_attention(query, keys, values)
    hidden = torch.autograd.grad(output, values)[0].flatten()[1].log()
    assert output == 2 and hidden.item() == pytest.approx(-10 if attention else -30, abs=1e-2)


def test_log_odds_do_not_saturate():
    logits = torch.tensor([[60.0, 0, 0], [0.5, 0.2, -1]], requires_grad=True)
    odds = log_odds_of_softmax(logits)
    torch.testing.assert_close(odds[1], logits[1].softmax(0).logit())
    assert odds[0, 0].item() == pytest.approx(60 - 0.6931, abs=1e-3)
    assert torch.autograd.grad(odds[0, 0], logits)[0][0].tolist() == pytest.approx(
        [1, -0.5, -0.5], abs=1e-4
    )


def test_weights_with_another_head_load_by_name(tmp_path):
    name = "ssdlite320_mobilenet_v3_large"
    tuned = models.get_model(name, num_classes=5, weights_backbone=None).state_dict()
    save_file(tuned, tmp_path / "ssd.safetensors")
    loaded = yoao.load_model(f"torchvision:{name}", tmp_path / "ssd.safetensors")
    torch.testing.assert_close(loaded.state_dict(), tuned)
    spec = detectors.from_transformers("Detr", tmp_path / "detr")
    loaded = yoao.load_model(spec, tmp_path / "detr" / "model.safetensors")
    torch.testing.assert_close(loaded.state_dict(), yoao.load_model(spec).state_dict())


def test_a_bare_transformers_model_finds_its_processor(tmp_path):
    model = yoao.load_model(detectors.from_transformers("Detr", tmp_path))
    bare, whole = (yoao.detect(m, IMAGES, threshold=0.1, eps=0.1) for m in (model.network, model))
    assert all(map(torch.equal, bare.adversarial, whole.adversarial))


def test_a_detector_is_no_classifier(model):
    with pytest.raises(yoao.InputError, match="use detect"):
        yoao.attack(model, IMAGES[0][None])


@pytest.mark.real
def test_detr_loses_its_objects():
    folder = zoo.data_root() / "coco"
    model, image = yoao.load_model("hf:facebook/detr-resnet-50"), folder / "images/000000555705.jpg"
    done = yoao.detect(model, image, folder / "annotations.json", eps=8 / 255, steps=3)
    assert done.map_clean > 0.7 and done.map_attacked < done.map_clean / 5
    (clean,) = done.before
    assert model.class_names[clean["labels"][clean["scores"].argmax()]] == "cat"


@pytest.mark.real
def test_fine_tuning_hardens_a_small_detector():
    digits = zoo.mnist(slice(None))
    training, (images, truth) = digit_scenes(*digits, 2000), digit_scenes(*digits, 25, seed=1)
    torch.manual_seed(0)
    model, runs = small_fcos(), []
    for recipe, epochs in ("standard", 3), ("once", 1):
        yoao.train(
            model, *training, recipe=recipe, eps=0.1, epochs=epochs, batch_size=16, held_out=4
        )
        runs.append(yoao.detect(model, images, truth, eps=0.1))
    plain, hardened = runs
    assert hardened.map_clean > 0.85 * plain.map_clean > 0.5
    assert hardened.map_attacked > max(3 * plain.map_attacked, 0.25)


def test_padding_does_not_move_the_boxes(tmp_path):
    model = yoao.load_model(detectors.from_transformers("Detr", tmp_path))
    size = {"max_height": 56, "max_width": 56}
    model.processor = type(model.processor)(size=size, pad_size={"height": 56, "width": 56})
    entry = {"bbox": [10, 10, 30, 20], "category_id": 1, "area": 1}
    picture = to_pil_image(IMAGES[0])  # 40 x 56
    inputs = model.processor(picture, {"image_id": 0, "annotations": [entry]}, return_tensors="pt")
    target = {"boxes": torch.tensor([[10.0, 10, 40, 30]]), "labels": torch.tensor([1])}
    pixels = pil_to_tensor(picture) / 255
    torch.testing.assert_close(model([pixels], [target])["loss"], model.network(**inputs).loss)
    (label,) = inputs["labels"]
    model.network.register_forward_hook(
        lambda _, __, out: replace(out, pred_boxes=0 * out.pred_boxes + label["boxes"])
    )
    found = model([pixels])[0]
    for key in "boxes", "candidate_boxes":
        torch.testing.assert_close(found[key][:1], target["boxes"])


def test_the_training_attack_meets_no_dropout(model):
    targets = [{"boxes": torch.tensor([[4.0, 4, 24, 28]]), "labels": torch.tensor([1])}]
    loss = BatchLoss(adapted(model)).eval()
    loss.sizes, loss.targets = [IMAGES[0].shape], targets
    losses = []
    for seed in 0, 1:
        torch.manual_seed(seed)
        losses.append(loss(IMAGES[0][None])[0].item())
    # Faster R-CNN's loss samples its proposals.
    assert losses[0] == pytest.approx(losses[1], rel=0.3 if hasattr(model, "rpn") else 0)


def test_an_image_without_proposals_is_not_invalid():
    model = detectors.faster_rcnn()
    model.rpn.score_thresh = 1.0
    statuses = [
        yoao.detect(model, IMAGES[:1], goal=goal, eps=0.1).status
        for goal in ("fabricate", "vanish")
    ]
    assert statuses == [["not_fooled"], ["no_objects"]]


def test_boxes_in_torchvisions_other_formats_are_converted():
    boxes = tv_tensors.BoundingBoxes([[5, 5, 30, 40]], format="XYWH", canvas_size=(64, 64))
    assert Annotation.of({"boxes": boxes, "labels": [1]}).objects.boxes.tolist() == [[5, 5, 35, 45]]
    assert not len(Annotation.of({"image_id": 3}).objects)


@pytest.mark.parametrize("name", ["googlenet", "fcos_resnet50_fpn"])
def test_fine_tuned_weights_meet_the_network_that_torchvision_publishes(
    name, tmp_path, monkeypatch
):
    """Its builders change the network when they load weights; here, random ones."""
    weights = models.get_model_weights(name).DEFAULT
    monkeypatch.setattr(weights, "get_state_dict", lambda **_: {})
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        published = models.get_model(name, weights=weights)
    save_file(published.state_dict(), tmp_path / "tuned.safetensors")
    loaded = yoao.load_model(f"torchvision:{name}", tmp_path / "tuned.safetensors")
    network = getattr(loaded, "network", loaded)
    assert list(map(repr, network.children())) == list(map(repr, published.children()))
    assert getattr(network, "transform_input", None) == getattr(published, "transform_input", None)
