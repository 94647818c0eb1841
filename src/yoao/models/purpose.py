"""What the caller wants a published model for."""

from collections.abc import Sequence
from dataclasses import dataclass

from yoao.core.errors import InputError
from yoao.core.other_tasks import FEATURES

ENCODING_TASKS = "embedding", "verification"
PROMPT = "a photo of a {}."


@dataclass(frozen=True)
class Purpose:
    """By default, what it was trained for. `classes` ask for a zero-shot classifier."""

    task: str | None = None
    classes: Sequence[str] | None = None
    prompts: Sequence[str] = (PROMPT,)

    def __post_init__(self) -> None:
        if self.classes is None:
            return
        named = all(isinstance(name, str) and name.strip() for name in self.classes)
        if isinstance(self.classes, str) or len(self.classes) < 2 or not named:
            raise InputError("Zero-shot classification needs a list of at least two class names.")
        if not self.prompts or not all("{}" in prompt for prompt in self.prompts):
            raise InputError(f"A prompt needs {{}} where the name goes, as in {PROMPT!r}.")
        if self.task not in (None, "classification"):
            raise InputError(f"Class names make a zero-shot classifier, not one for {self.task}.")

    @property
    def encodes(self) -> bool:
        return self.task in ENCODING_TASKS

    def check_backbone(self, spec: str) -> None:
        """For a network without a head."""
        if self.task in ("classification", "multilabel", "segmentation"):
            raise InputError(f"{spec} {FEATURES}.")

    def refuse_classes(self, spec: str) -> None:
        if self.classes is not None:
            raise InputError(
                f"{spec} has no text encoder to read class names; choose a CLIP-like model, such "
                "as hf:openai/clip-vit-base-patch32."
            )


AS_TRAINED = Purpose()
