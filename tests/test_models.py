"""Every kind of SPEC, and weights as training frameworks save them."""

import os
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import toys
import yoao
from yoao.models.load import on_device

PHOTO = Image.fromarray((toys.images(1)[0] * 255).byte().permute(1, 2, 0).numpy()).resize(
    (400, 300)
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("photo.png")


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def logits(model):
    output = model(yoao.load_data("photo.png", model)[0][None])
    return getattr(output, "logits", output)


@pytest.mark.parametrize(
    "content",
    [
        lambda m: m.state_dict(),
        lambda m: prefixed("module.", m),
        lambda m: {"model": prefixed("_orig_mod.module.", m), "epoch": 3},
        lambda m: {"state_dict": prefixed("net.", m) | {"loss.weight": torch.ones(5)}, "epoch": 3},
    ],
)
def test_weights_under_any_wrapper(content):
    other = toys.network(seed=3)
    torch.save(content(other), "weights.ckpt")
    save_file(prefixed("module.", other), "weights.safetensors")
    state = torch.get_rng_state()
    for file in "weights.ckpt", "weights.safetensors":
        loaded = yoao.load_model("toys:network", weights=file)
        torch.testing.assert_close(loaded.state_dict(), other.state_dict())
    assert torch.equal(torch.get_rng_state(), state)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"state_dict": Payload()}, "could run code"),
        (toys.network, "could run code"),
        (lambda: toys.linear().state_dict(), "lacks 0.weight"),
        (lambda: toys.network(classes=3).state_dict(), "size mismatch"),
        (lambda: toys.network().state_dict() | {"9.weight": torch.ones(1)}, "Unexpected"),
        (lambda: prefixed("a.", toys.network()) | prefixed("ema.", toys.network()), "a., ema."),
        (lambda: [1, 2], "holds no weights"),
    ],
)
def test_weights_that_do_not_fit_or_are_not_safe(content, message):
    torch.save(content(), "weights.pt")
    with pytest.raises(yoao.InputError, match=message):
        yoao.load_model(toys.SPEC, weights="weights.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("spec", "build"),
    [
        ("timm:resnet10t", lambda: timm.create_model("resnet10t", num_classes=3)),
        ("torchvision:resnet18", lambda: torchvision.models.resnet18(num_classes=3)),
    ],
)
def test_a_fine_tuned_head_loses_imagenets_names(spec, build):
    save_file((network := build()).state_dict(), "tuned.safetensors")
    model = yoao.load_model(spec, "tuned.safetensors")
    torch.testing.assert_close(model.network.state_dict(), network.state_dict())
    assert not model.class_names and not model.class_ids and logits(model).shape == (1, 3)


def test_a_torchvision_model_comes_with_its_preprocessing(monkeypatch):
    network = torchvision.models.resnet18().eval()
    weights = torchvision.models.ResNet18_Weights.DEFAULT
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *a, **k: network.state_dict())
    model = yoao.load_model("torchvision:resnet18")
    torch.testing.assert_close(logits(model), network(weights.transforms()(PHOTO)[None]))
    assert (model.class_names[1], model.class_ids[1]) == ("goldfish", "n01443537")


@pytest.mark.parametrize("processor", ["ViT", "ConvNext", "MobileViT", "EfficientNet"])
def test_a_hugging_face_folder_comes_with_its_preprocessing(processor):
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "cat, feline", 1: "dog"}
    )
    network = transformers.ResNetForImageClassification(config).eval()
    process = getattr(transformers, f"{processor}ImageProcessor")()
    network.save_pretrained("saved")
    process.save_pretrained("saved")
    model = yoao.load_model("hf:saved")
    theirs = process(PHOTO, return_tensors="pt")["pixel_values"]
    seen = []
    model.network.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    torch.testing.assert_close(logits(model), network(theirs).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(seen[0], theirs, atol=1e-4, rtol=1e-4)
    assert model.class_names == ["cat", "dog"]

    network.resnet.save_pretrained("saved")
    assert yoao.load_model("hf:saved").task == "embedding"


def test_a_hugging_face_model_takes_the_weights_that_transformers_saves():
    import transformers

    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.ViTForImageClassification(config).save_pretrained("base")
    transformers.ViTImageProcessor().save_pretrained("base")
    config.num_labels = 3
    tuned = transformers.ViTForImageClassification(config)
    tuned.save_pretrained("tuned")
    torch.save(prefixed("model.", tuned), "tuned.ckpt")
    for file in "tuned/model.safetensors", "tuned.ckpt":
        loaded = yoao.load_model("hf:base", file).network
        torch.testing.assert_close(loaded.state_dict(), tuned.state_dict())


@pytest.mark.real
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_hub_model_gets_real_photos_right_and_is_fooled(name):
    model = yoao.load_model(f"hf:{name}")
    data = yoao.load_data(Path(os.environ["YOAO_DATA"], "imagenet"), model, limit=3)
    result = yoao.attack(model, data)
    assert result.success.sum() >= 2 and "not_fooled" not in result.status


@pytest.mark.parametrize("batch", [1, 4, None])
def test_an_exported_program_takes_any_batch(batch):
    network, x = toys.network(), toys.images(70)
    shapes = None if batch else [{0: torch.export.Dim("batch", min=2, max=16)}]
    torch.export.save(
        torch.export.export(network, (x[: batch or 3],), dynamic_shapes=shapes), "m.pt2"
    )
    result, expected = (
        yoao.attack(m, x, method="deepfool") for m in (yoao.load_model("m.pt2"), network)
    )
    torch.testing.assert_close(result.distance, expected.distance, rtol=0.02, atol=0)


def test_an_exported_program_moves_with_the_devices_in_its_graph():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x * torch.ones(4, device=x.device))

    torch.export.save(torch.export.export(Scaled(4, 3), (torch.rand(2, 4),)), "m.pt2")
    moved = on_device(yoao.load_model("m.pt2"), torch.device("meta"))
    assert moved(torch.empty(2, 4, device="meta")).shape == (2, 3)


@pytest.mark.parametrize(
    ("layer", "decomposed"),
    [
        (torch.nn.BatchNorm2d(3), False),
        (torch.nn.BatchNorm2d(3), True),
        (torch.nn.Dropout(inplace=True), False),
    ],
)
def test_a_program_exported_in_training_mode_is_refused(layer, decomposed):
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), layer, toys.linear()).train()
    program = torch.export.export(network, (toys.images(2),))
    torch.export.save(program.run_decompositions() if decomposed else program, "m.pt2")
    with pytest.raises(yoao.InputError, match="training mode"):
        yoao.load_model("m.pt2")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        nn.DataParallel,
        torch.jit.script,
        lambda m: torch.export.export(
            m, (toys.images(3),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        ).module(),
    ],
)
def test_compiled_and_wrapped_modules(wrap):
    network, x = toys.network(), toys.images(40)
    expected = yoao.evaluate(network, x, eps=0.004, effort=0.1)
    report = yoao.evaluate(wrap(network), x, eps=0.004, effort=0.1)
    assert 0 < report.robust_accuracy == expected.robust_accuracy < 1 and report.reliable


def test_a_batch_norm_without_statistics_is_named():
    model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), toys.linear())
    with pytest.warns(yoao.AttackWarning, match="rest of its batch"):
        yoao.attack(model, toys.images())
