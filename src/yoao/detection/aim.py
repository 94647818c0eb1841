"""What the caller asks of a detector's attack, and the goal that this makes in each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, get_args

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.objects import Objects, overlaps
from yoao.core.rows import where
from yoao.core.samples import as_tensor
from yoao.data.classes import look_up
from yoao.detection.goals import NEAR, GoalName, SceneGoal

ClassName = int | str


@dataclass(frozen=True)
class Aim:
    goal: GoalName = "untargeted"
    threshold: float = 0.5
    classes: list[int] | None = None
    target: int | None = None
    box: Tensor | str | None = None  # "top", or (1, 4) for all images, or a row for each

    @classmethod
    def resolve(
        cls, goal: Any, threshold: float, classes: ClassName | Sequence[ClassName] | None,
        target: ClassName | None, box: Any, names: Sequence[str] | None, count: int,
    ) -> "Aim":  # fmt: skip
        """`names` are the detector's classes, and `count` is the number of images."""
        if goal not in (goals := get_args(GoalName)):
            raise InputError(f"There is no goal {goal!r}; choose from {', '.join(goals)}.")
        if not 0 < threshold < 1:
            raise InputError(f"threshold is a score between 0 and 1, such as 0.5, not {threshold}.")
        if target is not None and goal != "mislabel":
            raise InputError("Only mislabel has a target; fabricate takes its class as `classes`.")
        if goal == "fabricate" and isinstance(box, str):
            raise InputError("For fabricate, the box is where to put the object; give its corners.")
        listed = [classes] if isinstance(classes, str | int) else classes
        if listed is not None and not len(listed):
            raise InputError("classes is empty; name at least one, or leave it out for all.")
        return cls(
            goal, threshold,
            None if listed is None else [class_index(name, names) for name in listed],
            None if target is None else class_index(target, names),
            box if box is None or (isinstance(box, str) and box == "top") else corners(box, count),
        )  # fmt: skip

    def goal_in(self, clean: Objects, place: int) -> SceneGoal:
        """From the clean detections of the image at `place`."""
        clean = clean[where(clean.scores > self.threshold)]
        classes, target = (
            None if given is None else clean.labels.new_tensor(given)
            for given in (self.classes, self.target)
        )
        box = self.box
        if isinstance(box, Tensor):
            box = box[place % len(box), None].to(clean.boxes)
        if self.goal == "fabricate":
            assert not isinstance(box, str)
            return SceneGoal(self.goal, clean[:0], clean, self.threshold, None, classes, box)
        chosen = torch.isin(clean.labels, clean.labels if classes is None else classes)
        chosen = chosen if target is None else chosen & (clean.labels != target)
        if box is not None and chosen.any():
            fit = clean.scores if isinstance(box, str) else overlaps(box, clean.boxes)[0] - NEAR
            best = fit.where(chosen, -1).argmax()
            chosen = (torch.arange(len(clean), device=best.device) == best) & (fit > 0)
        banned = classes if box is None else None
        return SceneGoal(
            self.goal, clean[where(chosen)], clean[where(~chosen)], self.threshold, banned, target,
            everything=classes is None and box is None,
        )  # fmt: skip

    def check_classes(self, labels: Sequence[int]) -> None:
        for index in (*(self.classes or ()), self.target):
            if index not in (None, *labels):
                raise InputError(
                    f"The detector has no class {index}; choose from {labels[0]} to {labels[-1]}."
                )


def class_index(given: Any, names: Sequence[str] | None) -> int:
    if isinstance(given, str) and (found := look_up([given], names or ())):
        return found[given]
    text = str(int(given) if isinstance(given, Integral | Tensor) else given).strip()
    if not text.isdecimal() or len(text) > 18:  # A label is a 64-bit integer.
        raise InputError(f"The detector has no single class named {given!r}; give its index.")
    return int(text)


def corners(given: Any, count: int) -> Tensor:
    boxes = torch.empty(0) if isinstance(given, str) else as_tensor(given, "box's corners").float()
    boxes = torch.atleast_2d(boxes)
    if boxes.shape not in ((1, 4), (count, 4)) or not (boxes[:, 2:] > boxes[:, :2]).all():
        raise InputError(
            "A box is 'top', or its left, top, right and bottom in pixels (not its width and "
            f"height); give one for all {count} images, or one for each."
        )
    return boxes
