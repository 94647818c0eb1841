"""DETR on COCO beside ART, and the fine-tuning of a small detector."""

import contextlib
import copy
import io
import json
import statistics

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.nn import functional as F
from torchvision.ops import box_convert
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import scenes
import yoao
import zoo
from entrants import timed
from measure import through_png

EPS = 8 / 255


class Detr(nn.Module):
    """DETR without yoao: `found` is its usual pipeline, and `forward` is what ART asks for."""

    def __init__(self):
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        super().__init__()
        self.network = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        self.processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50")
        self.standardize = zoo.Standardize(*zoo.IMAGENET_STATISTICS)

    @torch.no_grad()
    def found(self, image):
        picture = to_pil_image((255 * through_png(image[None])[0]).round().byte().cpu())
        inputs = self.processor(picture, return_tensors="pt").to(self.network.device)
        output = self.network(**inputs)
        return self.processor.post_process_object_detection(output, 0, [image.shape[1:]])[0]

    def train(self, mode=True):
        return self  # ART would switch its dropout on.

    def forward(self, images, targets):
        height, width = images.shape[2:]
        scale = min(800 / min(height, width), 1333 / max(height, width))
        resized = F.interpolate(images, (int(scale * height), int(scale * width)), mode="bilinear")
        shares = targets[0]["boxes"] / images.new_tensor([width, height] * 2)
        labels = {
            "class_labels": targets[0]["labels"],
            "boxes": box_convert(shares, "xyxy", "cxcywh"),
        }
        return {"loss": self.network(self.standardize(resized), labels=[labels]).loss}


def art_pgd(model, image, target, eps=EPS, steps=10):
    """On the training loss, with steps of ε/4."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.object_detection import PyTorchObjectDetector

    losses = "loss", "classification", "bbox_regression", "bbox_ctrness"
    estimator = PyTorchObjectDetector(
        model, image.shape, clip_values=(0, 1), attack_losses=losses,
        device_type="gpu" if image.is_cuda else "cpu",
    )  # fmt: skip
    attack = ProjectedGradientDescent(
        estimator, eps=eps, eps_step=eps / 4, max_iter=steps, verbose=False
    )
    target = {key: target[key] for key in ("boxes", "labels")}
    return torch.from_numpy(attack.generate(image[None].cpu().numpy(), np.array([target]))[0])


def coco_images(device):
    folder = zoo.data_root() / "coco"
    records = json.loads((folder / "annotations.json").read_bytes())["images"]
    pictures = {r["id"]: Image.open(folder / "images" / r["file_name"]) for r in records}
    return {key: (pil_to_tensor(p.convert("RGB")) / 255).to(device) for key, p in pictures.items()}


def coco_map(found):
    """By pycocotools' usual calls, from each image id's detections."""
    results = [
        {"image_id": key, "category_id": int(label), "bbox": box.tolist(), "score": float(score)}
        for key, one in found.items()
        for box, label, score in zip(
            box_convert(one["boxes"], "xyxy", "xywh"), one["labels"], one["scores"], strict=True
        )
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(zoo.data_root() / "coco" / "annotations.json")
        truth.dataset.setdefault("info", {})
        judge = COCOeval(truth, truth.loadRes(results), "bbox")
        judge.params.imgIds = list(found)
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return judge.stats[0]


def confident(found):
    return {key: values[found["scores"] > 0.5] for key, values in found.items()}


def on_coco(device, entrants):
    """Each entrant maps (reference, our model, image) to an image. They take turns on each."""
    reference, ours = (
        Detr().requires_grad_(False).to(device),
        yoao.load_model("hf:facebook/detr-resnet-50").to(device),
    )
    entrants = {"clean": lambda reference, ours, image: image} | entrants
    found, seconds = {name: {} for name in entrants}, dict.fromkeys(entrants, 0)
    for key, image in (images := coco_images(device)).items():
        for name, attack in entrants.items():
            example, took = timed(lambda: attack(reference, ours, image), device)  # noqa: B023
            assert (example.to(device) - image).abs().max() <= EPS * 1.0001
            found[name][key], seconds[name] = reference.found(example), seconds[name] + took
    yield "DETR, Linf 8/255", "mAP", "Detections above 0.5", "Seconds per image"
    for name in entrants:
        kept = sum(len(confident(one)["scores"]) for one in found[name].values())
        yield name, f"{coco_map(found[name]):.1%}", kept, f"{seconds[name] / len(images):.1f}"


def within_budget(**options):
    return lambda _, ours, image: yoao.detect(ours, [image], eps=EPS, **options).adversarial[0]


def beside_art(device):
    def art(reference, _, image):
        return art_pgd(reference, image, confident(reference.found(image)))

    return on_coco(device, {"yoao, steps=3": within_budget(steps=3), "ART's PGD": art})


def ten_steps(device):
    return on_coco(device, {goal: within_budget(goal=goal) for goal in ("untargeted", "vanish")})


def one_object(device):
    """The most confident object of each image is made to vanish."""
    model = yoao.load_model("hf:facebook/detr-resnet-50").to(device)
    images = list(coco_images(device).values())
    yield "DETR, one object", "Vanished", "Median L2", "F", "B"
    for method, steps in ("once", 1), ("tight", 8):
        done = yoao.detect(model, images, goal="vanish", box="top", method=method, steps=steps)
        cost = (f"{passes.float().mean():.1f}" for passes in (done.forwards, done.backwards))
        median = statistics.median(done.distance.tolist())
        yield method, f"{int(done.success.sum())} of {len(done)}", f"{median:.3g}", *cost


def fine_tuning(device, eps=0.1, count=8000, epochs=4):
    """Attacked by yoao's 20 steps and by ART's, on scenes of test digits."""
    training = scenes.digit_scenes(*zoo.mnist(slice(None), "train"), count)
    images, annotations = scenes.digit_scenes(*zoo.mnist(slice(None)), 200, seed=1)
    torch.manual_seed(0)
    model = scenes.small_fcos().to(device)
    yield f"FCOS on digits, Linf {eps}", "Clean mAP", "Attacked", "By ART", "Seconds to train"
    for recipe in "standard", "once":
        options = {"recipe": recipe, "eps": eps, "epochs": epochs, "batch_size": 32, "held_out": 50}
        seconds = yoao.train(model, *training, **options).history[-1]["seconds"]
        ours = yoao.detect(model, images, annotations, eps=eps, steps=20)
        twin = copy.deepcopy(model)
        pairs = zip(images.to(device), annotations, strict=True)
        theirs = [art_pgd(twin, image, target, eps, 20) for image, target in pairs]
        by_art = yoao.detect(model, theirs, annotations, eps=eps, steps=1).map_clean
        precisions = (f"{value:.1%}" for value in (ours.map_clean, ours.map_attacked, by_art))
        yield recipe, *precisions, f"{seconds:.0f}"


BENCHMARKS = {
    "detect/art": beside_art,
    "detect/budget": ten_steps,
    "detect/one-object": one_object,
    "detect/fine-tuning": fine_tuning,
}
