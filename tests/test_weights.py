"""Weights go both ways: from each library's files into yoao, and from `train` back."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import detectors
import toys
import yoao
from yoao.data.indexed import Indexed
from yoao.data.scenes import scenes_of
from yoao.store.tensors import read_tensors, write_tensors
from yoao.training.checkpoints import restore_checkpoint, save_checkpoint
from yoao.training.config import TrainingConfig
from yoao.training.detectors import DetectorTrainer
from yoao.training.trainer import Trainer

SHORT = "--eps", "1/255", "--epochs", "1", "--batch-size", "8", "--precision", "full"
PLAIN = {
    "epochs": 1, "batch_size": 4, "learning_rate": None, "weight_decay": 0.01, "augment": "none",
    "held_out": 2,
}  # fmt: skip


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def small_resnet():
    return timm.create_model("test_resnet", num_classes=5)


def mnasnet():
    return torchvision.models.MNASNet(0.1, num_classes=5)


@pytest.mark.parametrize("spec", ["timm:test_resnet", f"{__file__}:small_resnet"])
@pytest.mark.parametrize(
    "keys", [("state_dict", "state_dict_ema"), ("model", "model_ema"), ("model_ema",), ("model",)]
)
def test_a_timm_checkpoint_gives_what_timm_takes(spec, keys):
    torch.save({"state_dict_ema": None} | {k: small_resnet().state_dict() for k in keys}, "w.pth")
    loaded = yoao.load_model(spec, "w.pth")
    theirs = timm.create_model("test_resnet", num_classes=5, checkpoint_path="w.pth")
    same(getattr(loaded, "network", loaded), theirs)


def test_torchvisions_scripts_take_the_plain_weights():
    plain, averaged = toys.network(1), torch.optim.swa_utils.AveragedModel(toys.network(2))
    torch.save({"model": plain.state_dict(), "model_ema": averaged.state_dict()}, "w.pth")
    same(yoao.load_model(toys.SPEC, "w.pth"), plain)


@pytest.mark.parametrize("file", ["w.pth", "w.safetensors", "wrapped.ckpt"])
def test_a_module_that_needs_its_version(file):
    network = mnasnet()
    torch.save(network.state_dict(), "w.pth")
    save_file(network.state_dict(), "w.safetensors")
    torch.save({"state_dict": nn.DataParallel(nn.Sequential(network)).state_dict()}, "wrapped.ckpt")
    same(yoao.load_model(f"{__file__}:mnasnet", file), network)


class Halved(nn.Linear):
    """Version 1 stored twice the bias."""

    _version = 2

    def __init__(self):
        super().__init__(2, 2)

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        state[f"{prefix}bias"] = state[f"{prefix}bias"] / (2 if metadata["version"] == 1 else 1)
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def get_extra_state(self):
        return getattr(self, "note", "none")

    def set_extra_state(self, note):
        self.note = note


def test_a_files_own_versions_and_extra_state_reach_the_module():
    (layer := Halved()).note = "calibrated"
    state = nn.ModuleDict({"net": layer}).state_dict()
    state._metadata["net"]["version"] = 1
    torch.save(state, "old.pth")
    loaded = yoao.load_model(f"{__file__}:Halved", "old.pth")
    assert torch.equal(loaded.bias, layer.bias / 2) and loaded.note == "calibrated"


def test_names_that_a_module_migrates_for_itself():
    """torchvision's published detectors and ViTs have such names."""
    network = detectors.faster_rcnn()
    nn.init.normal_(network.rpn.head.conv[0][0].weight)
    old = {n.replace("conv.0.0.", "conv."): v for n, v in network.state_dict().items()}
    save_file({n: v for n, v in old.items() if "num_batches" not in n}, "old.safetensors")
    same(yoao.load_model("detectors:faster_rcnn", "old.safetensors"), network)


def tied():
    return nn.Sequential(shared := nn.Linear(3, 3), nn.ReLU(), shared, nn.Linear(3, 2))


def test_tied_weights_that_were_saved_once():
    save_model(network := tied(), "w.safetensors")
    same(yoao.load_model(f"{__file__}:tied", "w.safetensors"), network)


def test_a_head_on_a_backbone_that_was_published_without_one(monkeypatch):
    name = "test_resnet.r160_in1k"
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs[name], "num_classes", 0)
    save_file((network := small_resnet()).state_dict(), "w.safetensors")
    same(yoao.load_model(f"timm:{name}", "w.safetensors").network, network)
    with pytest.raises(yoao.InputError, match="gives features"):
        yoao.load_model(f"timm:{name}", task="classification")


def test_a_misfit_is_not_blamed_on_the_connection():
    state = small_resnet().state_dict() | {"conv1.0.weight": torch.ones(1)}
    torch.save(state, "w.pth")
    with pytest.raises(yoao.InputError, match=r"size mismatch for conv1.*architecture"):
        yoao.load_model("timm:test_resnet", "w.pth")


@pytest.mark.parametrize(
    ("spec", "build"),
    [
        ("timm:test_resnet", small_resnet),
        ("torchvision:mnasnet0_5", lambda: torchvision.models.mnasnet0_5(num_classes=5)),
        (f"{__file__}:mnasnet", mnasnet),
    ],
)
def test_trained_weights_go_back_into_the_users_model(command, spec, build):
    torch.save((before := build()).state_dict(), "mine.pth")
    start = "--weights", "mine.pth", "--size", "32"
    assert command(*SHORT, *start, model=spec, name="train")[0] == 0
    state = (after := build()).state_dict()
    saved = load_file("run/model.safetensors")
    assert state.keys() == saved.keys()
    state.update(saved)  # MNASNet takes no state without its version.
    after.load_state_dict(state)
    assert not torch.equal(next(after.parameters()), next(before.parameters()))
    loaded = yoao.load_model(spec, "run/model.safetensors")
    same(getattr(loaded, "network", loaded), after)
    if spec.startswith("timm"):
        path = "run/model.safetensors"
        same(timm.create_model("test_resnet", num_classes=5, checkpoint_path=path), after)
        # yoao 0.3 wrote a prefix.
        write_tensors(Path("old.safetensors"), {f"network.{n}": v for n, v in saved.items()})
        same(yoao.load_model(spec, "old.safetensors").network, after)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_trained_hugging_face_model_opens_with_from_pretrained(command, dtype):
    import transformers as hf

    config = hf.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8,
        image_size=8, patch_size=4,
    )  # fmt: skip
    (before := hf.ViTForImageClassification(config).to(dtype)).save_pretrained("base")
    hf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("base")
    for place, image in enumerate(toys.images(21)):
        Path(f"pets/{(name := ('cat', 'dog', 'eel')[place % 3])}").mkdir(
            parents=True, exist_ok=True
        )
        torchvision.utils.save_image(image, f"pets/{name}/{place}.png")
    assert command(*SHORT, "--classes", "3", model="hf:base", data="pets", name="train")[0] == 0
    theirs, report = hf.AutoModelForImageClassification.from_pretrained(
        "run", output_loading_info=True
    )
    assert not any(report.values()) and theirs.dtype == dtype
    assert theirs.config.id2label == {0: "cat", 1: "dog", 2: "eel"}
    torch.testing.assert_close(theirs.state_dict(), load_file("run/model.safetensors"))
    assert not torch.equal(theirs.vit.embeddings.cls_token, before.vit.embeddings.cls_token)
    assert hf.pipeline("image-classification", "run")("pets/cat/0.png")[0]["score"] > 1 / 3
    for loaded in yoao.load_model("hf:run"), yoao.load_model("hf:base", "run/model.safetensors"):
        same(loaded.network, theirs)


class Adapter(detectors.Quarters):
    """A user's own, with weights both in and beside its `network`."""

    def __init__(self):
        super().__init__()
        self.network = nn.Conv2d(3, 3, 1)

    def forward(self, images, targets=None):
        if targets is None:
            return super().forward(images)
        return {"loss": sum(self.network(x).square().mean() for x in images) * self.slope}


SCENES = [detectors.scene({0: 1}, 40, 48)] * 6
TRUTH = [{"boxes": torch.tensor([[0.0, 0, 24, 20]]), "labels": torch.tensor([1])}] * 6


@pytest.mark.parametrize("kind", ["own", "torchvision", "transformers"])
def test_a_trained_detectors_weights_go_back(command, kind):
    import transformers as hf

    names = ["red", "green", "blue"] if kind == "own" else ["a", "b", "c", "d"]
    detectors.write_coco("coco", SCENES, TRUTH, list(enumerate(names)))
    specs = {"own": f"{__file__}:Adapter", "torchvision": "detectors:faster_rcnn"}
    spec = specs.get(kind) or detectors.from_transformers("Detr", "base")
    words = "--annotations", "coco.json", "--eps", "1/255", "--epochs", "1", "--recipe", "standard"
    assert command(*words, model=spec, data="coco", name="train")[0] == 0
    ours = yoao.load_model(spec, "run/model.safetensors")
    if kind == "transformers":
        same(ours.network, hf.AutoModelForObjectDetection.from_pretrained("run"))
        assert hf.AutoImageProcessor.from_pretrained("run").size["shortest_edge"] == 48
    else:
        (theirs := yoao.load_model(spec)).load_state_dict(load_file("run/model.safetensors"))
        same(ours, theirs)
    assert not torch.equal(*(list(m.parameters())[-1] for m in (ours, yoao.load_model(spec))))


def course(detects):
    return TrainingConfig.resolve("standard", "linf", 0.01, {}, {}, detects, **PLAIN)


def test_the_released_checkpoint_of_an_adapter_with_a_network_resumes():
    def trainer():
        return DetectorTrainer(model := Adapter(), *scenes_of(SCENES, TRUTH, model), course(True))

    first, second = trainer(), trainer()
    inner = first.network.network.state_dict()
    tensors = {f"last.{name}": value for name, value in inner.items()}
    tensors |= {f"best/{place}": 2 * value for place, value in enumerate(inner.values())}
    record = json.dumps({"learning_rate": 0.1})
    write_tensors(Path("checkpoint"), tensors, record=record, step="0")
    restore_checkpoint(second, Path("checkpoint"))
    same(second.network, first.network)
    assert torch.equal(second.best["network.bias"], 2 * inner["bias"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_learn_and_resume_in_single_precision(dtype):
    def trainer():
        x = toys.images(42)
        data = Indexed.of(x, np.arange(42) % 5)
        return Trainer(toys.network().to(dtype), data, course(False))

    whole, resumed = trainer(), trainer()
    whole.run(lambda _: save_checkpoint(whole, Path("checkpoint")))
    assert read_tensors(Path("checkpoint"))[0]["last.0.weight"].dtype == torch.float32
    restore_checkpoint(resumed, Path("checkpoint"))
    resumed.run(lambda _: None)
    same(resumed.model, whole.model)
    weight = whole.model[0].weight
    assert weight.dtype == dtype and weight.isfinite().all()
    assert not torch.equal(weight, toys.network().to(dtype)[0].weight)
