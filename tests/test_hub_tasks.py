"""Segmenters, encoders and zero-shot classifiers by name, through their libraries' own classes."""

import json
import string

import pytest
import timm
import torch
import torchvision
import transformers as hf
from safetensors.torch import save_file
from torch.testing import assert_close

import yoao
from yoao.models.load import renew

TOWER = {
    "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16,
}  # fmt: skip
VISION = TOWER | {"image_size": 32, "patch_size": 8}
SIZE = {"height": 32, "width": 32}


@pytest.fixture
def pixels():
    return torch.randint(256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()


def saved(folder, network, processor):
    network.eval().save_pretrained(folder), processor.save_pretrained(folder)
    return f"hf:{folder}"


def test_a_segformer_is_a_segmenter_and_takes_other_weights(tmp_path, pixels):
    def build(labels):
        config = hf.SegformerConfig(
            num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 8],
            patch_sizes=[3, 3], strides=[2, 2], num_attention_heads=[1, 1], mlp_ratios=[1, 1],
            decoder_hidden_size=8, id2label=dict(enumerate(labels)),
        )  # fmt: skip
        return hf.SegformerForSemanticSegmentation(config).eval()

    network, processor = build(["sky", "road", "car"]), hf.SegformerImageProcessor(size=SIZE)
    model = yoao.load_model(spec := saved(tmp_path / "a", network, processor))
    inputs = processor(list(pixels), return_tensors="pt")
    assert model.task == "segmentation" and model.class_names == ["sky", "road", "car"]
    assert_close(model(pixels / 255).logits, network(**inputs).logits)
    (tuned := build("abcde")).save_pretrained(tmp_path / "b")
    model = yoao.load_model(spec, tmp_path / "b" / "model.safetensors")
    assert_close(model(pixels / 255).logits, tuned(**inputs).logits)


def test_a_mask_classifier_gives_its_processors_map(tmp_path, pixels):
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4,
        out_features=[f"stage{n}" for n in range(1, 5)],
    )  # fmt: skip
    config = hf.Mask2FormerConfig(
        backbone_config=backbone, feature_size=32, mask_feature_size=32, hidden_dim=32,
        encoder_feedforward_dim=8, dim_feedforward=8, encoder_layers=1, decoder_layers=2,
        num_queries=5, num_labels=4, init_std=0.5,
    )  # fmt: skip
    torch.manual_seed(0)
    network, processor = (
        hf.Mask2FormerForUniversalSegmentation(config),
        hf.Mask2FormerImageProcessor(size=SIZE),
    )
    model = yoao.load_model(saved(tmp_path, network, processor))
    output = network(processor(list(pixels), return_tensors="pt")["pixel_values"])
    theirs = torch.stack(processor.post_process_semantic_segmentation(output, [(32, 32)] * 3))
    assert model.task == "segmentation" and len(theirs.unique()) > 1
    assert (model(pixels / 255).argmax(1) == theirs).float().mean() > 0.97


@pytest.mark.parametrize("auxiliary", [False, True])
def test_a_torchvision_segmenter_takes_its_weights(tmp_path, pixels, auxiliary):
    name = "deeplabv3_mobilenet_v3_large" if auxiliary else "lraspp_mobilenet_v3_large"
    network = torchvision.models.get_model(name, weights_backbone=None, aux_loss=auxiliary).eval()
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    model = yoao.load_model(f"torchvision:{name}", tmp_path / "w.safetensors")
    prepare = torchvision.models.get_model_weights(name).DEFAULT.transforms(resize_size=None)
    assert model.task == "segmentation" and model.class_names[15] == "person"
    assert_close(model(pixels / 255)["out"], network(prepare(pixels))["out"])


def test_a_classifier_without_its_head_is_an_encoder(tmp_path, pixels):
    network = hf.ViTForImageClassification(hf.ViTConfig(**VISION))
    spec = saved(tmp_path, network, processor := hf.ViTImageProcessor(size=SIZE))
    tokens = network.vit(**processor(list(pixels), return_tensors="pt")).last_hidden_state
    for weights in None, tmp_path / "model.safetensors":
        encoder = yoao.load_model(spec, weights, task="embedding")
        assert encoder.task == "embedding"
        assert_close(encoder(pixels / 255), tokens[:, 0])


@pytest.mark.parametrize("classes", [0, 7])
def test_a_timm_encoder_takes_weights_with_or_without_a_head(tmp_path, pixels, classes):
    network = timm.create_model("test_resnet", num_classes=classes).eval()
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    encoder = yoao.load_model("timm:test_resnet", tmp_path / "w.safetensors", task="embedding")
    features = network.forward_features((pixels / 255 - encoder.mean) / encoder.std)
    assert_close(encoder(pixels / 255), network.forward_head(features, pre_logits=True))


def test_a_backbone_is_an_encoder_and_keeps_its_weights_under_a_new_head(tmp_path, pixels):
    network = hf.Dinov2Model(hf.Dinov2Config(**VISION))
    spec = saved(tmp_path, network, processor := hf.ViTImageProcessor(size=SIZE))
    encoder, inputs = yoao.load_model(spec), processor(list(pixels), return_tensors="pt")
    assert encoder.task == "embedding"
    assert_close(encoder(pixels / 255), network(**inputs).pooler_output)
    classifier = renew(encoder, spec, 5, False, 0)
    assert classifier.task is None and classifier(pixels / 255).logits.shape == (3, 5)
    assert_close(classifier.network.dinov2.state_dict(), network.state_dict())
    with pytest.raises(yoao.InputError, match="gives features"):
        yoao.load_model(spec, task="classification")
    with pytest.raises(yoao.InputError, match="no text encoder"):
        yoao.load_model(spec, classes=["cat", "dog"])


def test_zero_shot_gives_clips_own_logits(tmp_path, pixels):
    letters = [letter + end for letter in string.ascii_lowercase + "." for end in ("", "</w>")]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    (tmp_path / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(words)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = hf.CLIPTokenizer.from_pretrained(tmp_path)
    text = TOWER | {"vocab_size": len(words), "bos_token_id": 54, "eos_token_id": 55}
    torch.manual_seed(0)
    network = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8))
    processor = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SIZE)
    spec, names = saved(tmp_path, network, processor), ["cat", "sea_lion", "ox"]
    tokenizer.save_pretrained(tmp_path)

    model = yoao.load_model(spec, classes=names)
    prompts = ["a photo of a cat.", "a photo of a sea lion.", "a photo of a ox."]
    tokens = tokenizer(prompts, padding=True, return_tensors="pt")

    def own(images):
        return network(**tokens, **processor(list(images), return_tensors="pt"))

    assert_close(model(pixels / 255), own(pixels).logits_per_image, atol=1e-4, rtol=1e-4)
    embeddings = torch.nn.functional.normalize(yoao.load_model(spec)(pixels / 255))
    assert_close(embeddings, own(pixels).image_embeds, atol=1e-5, rtol=1e-4)
    result = yoao.attack(model, pixels / 255)
    after = own((255 * result.adversarial).round().byte()).logits_per_image.argmax(1)
    assert result.success.all() and (after != own(pixels).logits_per_image.argmax(1)).all()
    with pytest.raises(yoao.InputError, match="same text"):
        yoao.load_model(spec, classes=["cat", "Cat"])
