"""What the caller asks of a detector's attack, and the goal that this makes in each image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self, get_args

import torch
from torch import Tensor

from yoao.core.bypass import with_gradient_of
from yoao.core.errors import InputError
from yoao.core.goals import INVALID, NO_OBJECTS, Goal
from yoao.core.network import Model, Normalize
from yoao.core.objects import Objects, overlaps
from yoao.core.outcome import Outcome
from yoao.core.problem import Problem
from yoao.core.records import SceneRecord
from yoao.core.rows import where
from yoao.core.samples import as_tensor
from yoao.core.task import Request, Task
from yoao.data.classes import look_up
from yoao.tasks.detection.detector import Detector, Outputs, labels_in
from yoao.tasks.detection.goals import NEAR, SURE, DetectorOutput, GoalName, ImageGoal

ClassName = int | str


@dataclass(frozen=True)
class DetectionGoal(Goal):
    """One boundary for each image: the final detections meet its goal, or they do not."""

    images: tuple[ImageGoal, ...]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        chosen = torch.arange(len(self.images))[rows if isinstance(rows, slice) else rows.cpu()]
        images = tuple(self.images[row] for row in chosen.tolist())
        return replace(super().__getitem__(rows), images=images)

    def gaps(self, output: Outputs) -> Tensor:
        margins = [margin_of(*pair) for pair in zip(self.images, output.images, strict=True)]
        return (
            -torch.stack(margins)[:, None] if margins else torch.empty(0, 1, device=output.device)
        )

    def valid(self, output: Outputs) -> Tensor:
        return torch.tensor([bool(image.valid) for image in output.images]).bool().to(output.device)

    def scale(self, clean: Outputs) -> Tensor:
        return self.gaps(clean)[:, 0].abs()

    def status(self, clean: Outputs) -> Tensor:
        moot = torch.tensor([goal.is_moot for goal in self.images], device=clean.device)
        return (NO_OBJECTS * moot).where(self.valid(clean), INVALID)


def margin_of(goal: ImageGoal, output: DetectorOutput) -> Tensor:
    if not output.valid:
        return torch.nan * (output.boxes.new_zeros(()) if output.anchor is None else output.anchor)
    margin = goal.margin(output).clamp(max=-SURE) if goal.is_moot else goal.margin(output)
    if output.anchor is not None and (goal.is_moot or not len(output.boxes)):
        # Nothing is left to push on, and a missing gradient would be taken for a fault.
        return with_gradient_of(margin, output.anchor)
    return margin


@dataclass(frozen=True)
class DetectionTask(Task):
    name: GoalName = "untargeted"
    threshold: float = 0.5
    classes: list[int] | None = None
    target: int | None = None
    box: Tensor | str | None = None  # "top", or (1, 4) for all images, or a row for each

    @classmethod
    def resolve(
        cls, goal: Any, threshold: float, classes: ClassName | Sequence[ClassName] | None,
        target: ClassName | None, box: Any, names: Sequence[str] | None, count: int,
    ) -> "DetectionTask":  # fmt: skip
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

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> Detector:
        return Detector(model, normalize, device)

    def goal(self, clean: Outputs, request: Request) -> DetectionGoal:
        if self.name in ("mislabel", "fabricate") and not all(i.complete for i in clean.images):
            raise InputError(
                "This goal needs the scores of classes that are not detected; have the detector "
                "return candidate_boxes and candidate_logits too, as docs/detectors.md describes."
            )
        if clean.images[0].valid and (labels := labels_in(clean.images[0])):
            self.check_classes(labels)
        pairs = zip(clean.images, request.places.tolist(), strict=True)
        return DetectionGoal(tuple(self.goal_in(one.found, place) for one, place in pairs))

    def complete(self, outcome: Outcome, chunk: Problem, final: Outputs, thorough: bool) -> Outcome:
        assert isinstance(chunk.goal, DetectionGoal)
        unknown = dict[str, Any].fromkeys(("label", "predicted", "clean_confidence", "confidence"))
        rows, details = [], list[Any]()
        for row, status in enumerate(outcome.result.status):
            before, after = (output.images[row].found for output in (chunk.clean, final))
            valid = status != "invalid"
            details.append(
                [found.to("cpu").as_lists() for found in (before, after)] if valid else None
            )
            cells = unknown | (compared(chunk.goal.images[row], after) if valid else {})
            rows.append(cells | {"clean_class": cells["label"]})
        columns = {name: [row.get(name) for row in rows] for name in max(rows, key=len)}
        # All attacked images count towards the precision, so all are saved.
        return replace(
            outcome, columns=columns, kind=SceneRecord, saves=("fooled", "not_fooled"),
            details={"each": details} if len(details) > 1 else details[0],
        )  # fmt: skip

    def goal_in(self, clean: Objects, place: int) -> ImageGoal:
        """From the clean detections of the image at `place`."""
        clean = clean[where(clean.scores > self.threshold)]
        classes, target = (
            None if given is None else clean.labels.new_tensor(given)
            for given in (self.classes, self.target)
        )
        box = self.box
        if isinstance(box, Tensor):
            box = box[place % len(box), None].to(clean.boxes)
        if self.name == "fabricate":
            assert not isinstance(box, str)
            return ImageGoal(self.name, clean[:0], clean, self.threshold, None, classes, box)
        chosen = torch.isin(clean.labels, clean.labels if classes is None else classes)
        chosen = chosen if target is None else chosen & (clean.labels != target)
        if box is not None and chosen.any():
            fit = clean.scores if isinstance(box, str) else overlaps(box, clean.boxes)[0] - NEAR
            best = fit.where(chosen, -1).argmax()
            chosen = (torch.arange(len(clean), device=best.device) == best) & (fit > 0)
        banned = classes if box is None else None
        return ImageGoal(
            self.name, clean[where(chosen)], clean[where(~chosen)], self.threshold, banned, target,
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


def compared(goal: ImageGoal, after: Objects) -> dict[str, Any]:
    """The counts, and what became of the most confident of the chosen objects."""
    after = after[where(after.scores > goal.threshold)]
    cells: dict[str, Any] = {
        "objects": len(goal.chosen),
        "objects_left": int(goal.remaining(after).sum()),
        "clean_detections": len(goal.chosen) + len(goal.spared),
        "detections": len(after),
    }
    if len(goal.chosen):
        first = goal.chosen[goal.chosen.scores.argmax()[None]]
        cells |= {"label": int(first.labels), "clean_confidence": float(first.scores)}
        if len(after) and (overlap := overlaps(first.boxes, after.boxes)[0]).max() > NEAR:
            heir = after[overlap.argmax()]
            cells |= {"predicted": int(heir.labels), "confidence": float(heir.scores)}
    return cells
