"""Hugging Face networks whose answer has to be put together: embeddings, zero-shot and masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError
from yoao.core.norms import TINY
from yoao.models.pretrained import Pretrained

PROMPTS_AT_ONCE = 64


class ImageEncoder(Pretrained):
    """The pooled output; without one, the class token, or else the mean over the image."""

    task: str | None = "embedding"

    def run(self, inputs: Tensor) -> Tensor:
        network: Any = self.network
        if hasattr(network, "get_image_features"):
            return pooled(network.get_image_features(pixel_values=inputs))
        output = network(inputs)
        if output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        has_token = hasattr(getattr(network, "embeddings", None), "cls_token")
        return states[:, 0] if has_token else states.mean(1)


class ZeroShot(ImageEncoder):
    """A classifier whose class weights are the embeddings of text (Radford et al. 2021)."""

    task = None
    class_weights: Tensor

    def learn(self, tokenizer: Any, names: Sequence[str], prompts: Sequence[str]) -> None:
        """A class's weights are the mean over its prompts."""
        network: Any = self.network
        texts = [
            prompt.replace("{}", name.replace("_", " ")) for name in names for prompt in prompts
        ]
        # SigLIP reads its last token, and so needs the padding that it was trained with.
        length = network.config.text_config.max_position_embeddings
        tokens = tokenizer(
            texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        if len(tokens["input_ids"].view(len(names), -1).unique(dim=0)) < len(names):
            raise InputError(
                "Two classes are the same text to the model; give each a name of its own, and "
                "check that the model comes with its tokenizer."
            )
        with torch.no_grad():
            parts = torch.arange(len(texts)).split(PROMPTS_AT_ONCE)
            found = torch.cat([
                pooled(network.get_text_features(**{key: v[rows] for key, v in tokens.items()}))
                for rows in parts
            ])  # fmt: skip
            means = F.normalize(found).view(len(names), len(prompts), -1).mean(1)
            cold = hasattr(network, "logit_scale")
            scale = network.logit_scale.exp() if cold else 1 / getattr(network, "temperature", 0.01)
            self.register_buffer("class_weights", scale * F.normalize(means), persistent=False)
        self.class_names = list(names)

    def run(self, inputs: Tensor) -> Tensor:
        return F.linear(F.normalize(super().run(inputs)), self.class_weights)


class MaskClassifier(Pretrained):
    """MaskFormer's rule (Cheng et al. 2021): a class scores the sum over the masks of each one's
    probability of it. The logarithms of those are the logits."""

    task = "segmentation"

    def run(self, inputs: Tensor) -> Tensor:
        output = self.network(inputs)
        classes = output.class_queries_logits.softmax(2)[..., :-1]  # The last is "no object".
        masks = F.interpolate(output.masks_queries_logits, inputs.shape[2:], mode="bilinear")
        return torch.einsum("nqc,nqhw->nchw", classes, masks.sigmoid()).clamp(min=TINY).log()


def pooled(features: Any) -> Tensor:
    """transformers 4 gives the tensor itself."""
    return features if isinstance(features, Tensor) else features.pooler_output
