"""Hugging Face models as people publish them, and networks that are no classifiers."""

import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_pil_image

import detectors
import toys
import yoao

SIZE = {"height": 16, "width": 16}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resnet(**settings):
    torch.manual_seed(0)
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], **{"num_labels": 5} | settings
    )
    return hf.ResNetForImageClassification(config).eval()


def vit(**settings):
    torch.manual_seed(0)
    config = hf.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        patch_size=4, num_labels=5, initializer_range=0.2, **{"image_size": 16} | settings,
    )  # fmt: skip
    return hf.ViTForImageClassification(config).eval()


def saved(network, processor=None):
    network.save_pretrained("saved")
    (processor or hf.ViTImageProcessor(size=SIZE)).save_pretrained("saved")
    return "hf:saved"


@torch.no_grad()
def own_answers(images):
    """By transformers' own calls, on each image alone as a file would hold it."""
    network = hf.AutoModelForImageClassification.from_pretrained("saved")
    processor = hf.AutoImageProcessor.from_pretrained("saved")
    pictures = (to_pil_image((255 * image).round().byte()) for image in images)
    inputs = (processor(picture, return_tensors="pt").to(network.dtype) for picture in pictures)
    return torch.cat([network(**one).logits for one in inputs])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build", [resnet, vit])
def test_a_half_precision_model_is_fooled_in_its_own_pipeline(build, dtype):
    model = yoao.load_model(saved(build().to(dtype)))
    x, seen = toys.images(32, (3, 16, 16), grid=True), []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    result = yoao.attack(model, x, method="tight")
    theirs = model.processor((255 * x).round().byte(), return_tensors="pt")["pixel_values"]
    assert torch.equal(seen[0][0], theirs[0].to(dtype))
    fooled = own_answers(result.adversarial).argmax(1) != result.label
    assert result.success.sum() > 16 and fooled[result.success].all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_detector_is_judged_as_it_is_stored(dtype):
    spec = detectors.from_transformers("Detr", "saved")
    hf.AutoModelForObjectDetection.from_pretrained("saved").to(dtype).save_pretrained("saved")
    model, image = yoao.load_model(spec), toys.images(1, (3, 40, 56), grid=True)[0]

    @torch.no_grad()
    def scores(image):
        inputs = model.processor(to_pil_image((255 * image).round().byte()), return_tensors="pt")
        output = hf.AutoModelForObjectDetection.from_pretrained("saved")(**inputs.to(dtype))
        return model.processor.post_process_object_detection(output, 0)[0]["scores"].float()

    threshold = 0.97 * float(scores(image).max())
    done = yoao.detect(model, [image], goal="vanish", threshold=threshold, eps=0.3, steps=20)
    assert done.success[0] and scores(done.adversarial[0]).max() < threshold
    assert torch.equal(done.after[0]["scores"].sort()[0], scores(done.adversarial[0]).sort()[0])


GREY = {"image_mean": [0.4], "image_std": [0.3], "do_convert_rgb": False}
PROCESSORS = {
    "no crop": (3, lambda: hf.BitImageProcessor(size={"shortest_edge": 16}, do_center_crop=False)),
    "no resize": (3, lambda: hf.ViTImageProcessor(do_resize=False)),
    "no rescale": (3, lambda: hf.ViTImageProcessor(size=SIZE, do_rescale=False, image_std=[9] * 3)),
    "no normalisation": (3, lambda: hf.ViTImageProcessor(size=SIZE, do_normalize=False)),
    "oblong": (3, lambda: hf.ViTImageProcessor(size={"height": 12, "width": 20})),
    "grey": (1, lambda: hf.ViTImageProcessor(size=SIZE, **GREY)),
    "grey, no resize": (1, lambda: hf.ViTImageProcessor(do_resize=False, **GREY)),
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_an_unusual_processor(kind):
    channels, processor = PROCESSORS[kind]
    model = yoao.load_model(saved(resnet(num_channels=channels), processor()))
    Path("photos").mkdir()
    sizes = [(24, 32)] * 3 if "no resize" in kind else [(24, 32), (40, 20), (30, 30)]
    for place, size in enumerate(sizes):
        to_pil_image(toys.images(1, (3, *size), seed=place)[0]).save(f"photos/{place}.png")
    data = yoao.load_data("photos", model)
    result = yoao.attack(model, data, method="tight")
    theirs = own_answers(result.adversarial)
    torch.testing.assert_close(model(result.adversarial).logits, theirs, atol=1e-4, rtol=1e-4)
    assert result.success.any() and (theirs.argmax(1) != result.label)[result.success].all()
    photo = Image.open("photos/2.png").convert("L" if channels == 1 else "RGB")
    clean = model.network(**model.processor(photo, return_tensors="pt")).logits
    torch.testing.assert_close(model(data[2][None]).logits, clean, atol=1e-4, rtol=1e-4)


def test_what_cannot_be_loaded_is_not_blamed_on_the_connection():
    with pytest.raises(yoao.InputError, match="does not just resize and normalise 4 channels"):
        yoao.load_model(saved(resnet(num_channels=4)))
    with pytest.raises(yoao.InputError, match="fails on an image"):
        yoao.load_model(saved(resnet(), hf.ViTImageProcessor(image_mean=[0.5, 0.5])))
    Path("saved/preprocessor_config.json").unlink()
    with pytest.raises(yoao.InputError, match=r"cannot be loaded.*check its files"):
        yoao.load_model("hf:saved")
    hf.GPT2Config().save_pretrained("saved")
    with pytest.raises(yoao.InputError, match="is a gpt2 model"):
        yoao.load_model("hf:saved")


def test_layers_that_are_named_like_a_wrapper_keep_their_weights():
    network = hf.LevitForImageClassification(hf.LevitConfig(depths=[1, 1, 1]))
    loaded = yoao.load_model(saved(network), "saved/model.safetensors").network
    torch.testing.assert_close(loaded.state_dict(), network.state_dict())


def edit_config(**entries):
    path = Path("saved/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "unset"])
@pytest.mark.parametrize("weights", [None, "saved/model.safetensors"])
def test_no_kernel_comes_from_the_hub(monkeypatch, key, weights):
    asked = []
    for name in "kernelize", "lazy_import_flash_attention":
        monkeypatch.setattr(hf.modeling_utils, name, lambda *a, **k: asked.append(a), raising=False)
    spec = saved(vit())
    edit_config(**{key: "kernels-community/flash-attn2"})
    network = yoao.load_model(spec, weights).network.train().eval()
    assert not asked and not getattr(network, "use_kernels", False)
    assert network.config._attn_implementation == "sdpa"


def test_a_quantised_model_is_left_to_its_owner():
    spec = saved(vit())
    edit_config(quantization_config={"quant_method": "fp8"})
    with pytest.raises(yoao.InputError, match="is quantised"):
        yoao.load_model(spec)


@pytest.mark.parametrize(
    ("problem", "task"),
    [("multi_label_classification", "multi-label"), ("regression", "regression")],
)
@pytest.mark.parametrize("name", ["attack", "evaluate", "compare", "train", "universal"])
def test_every_command_names_the_other_task(command, name, problem, task):
    spec = saved(resnet(problem_type=problem))
    words = ("--methods", "once,tight") if name == "compare" else ("--eps", "2/255")
    status, printed = command(*words, "--norm", "linf", model=spec, name=name)
    assert status == 2 and task in printed


def headless(network, name):
    setattr(network, name, nn.Identity())
    return network


def returning(network, part):
    return lambda x: part(network(x))


@pytest.mark.parametrize(
    ("build", "task"),
    [
        (lambda: resnet(problem_type="multi_label_classification"), "multi-label"),
        (
            lambda: returning(vit(problem_type="regression", image_size=32), lambda y: y.logits),
            "regression",
        ),
        (lambda: timm.create_model("test_resnet", num_classes=0), "features"),
        (lambda: nn.Sequential(timm.create_model("test_convnext", num_classes=0)), "features"),
        (lambda: headless(torchvision.models.shufflenet_v2_x0_5(), "fc"), "features"),
        (lambda: hf.ViTModel(vit(image_size=32).config), "features"),
        (
            lambda: returning(vit(image_size=32).vit, lambda y: y.last_hidden_state[:, 0]),
            "features",
        ),
    ],
)
def test_a_network_passed_in_python_tells_its_task(build, task):
    x = toys.images(2, (3, 32, 32))
    with pytest.raises(yoao.InputError, match=task):
        yoao.attack(build(), x, task=yoao.tasks.Classification())


@pytest.mark.parametrize(
    ("build", "column"),
    [
        (lambda: resnet(problem_type="multi_label_classification"), "wrong_tags"),
        (lambda: timm.create_model("test_resnet", num_classes=0), "cosine"),
        (lambda: hf.ViTModel(vit(image_size=32).config), "cosine"),
    ],
)
def test_a_network_that_tells_its_task_is_attacked_as_that(build, column):
    result = yoao.attack(build(), toys.images(2, (3, 32, 32)), method="fgsm")
    assert column in result.figures


def test_scores_built_on_such_a_network_are_attacked():
    body, x = timm.create_model("test_resnet", num_classes=0), toys.images(4, (3, 16, 16))
    (given_a_head := timm.create_model("test_resnet", num_classes=0)).fc = nn.Linear(96, 3)
    tags = resnet(problem_type="multi_label_classification")
    one_tag = returning(tags, lambda y: torch.stack([0 * y.logits[:, 2], y.logits[:, 2]], 1))
    for model in nn.Sequential(body, nn.Linear(96, 96)), given_a_head, one_tag:
        assert len(yoao.attack(model, x, method="fgsm").status) == 4
