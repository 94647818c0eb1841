"""Segmentation as a task: its maps, its figures and its data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.network import Model, Normalize
from yoao.core.oracle import Oracle
from yoao.core.records import class_name
from yoao.core.task import Request, Task
from yoao.data.classes import is_index, look_up
from yoao.data.imageset import class_names_of
from yoao.data.maps import load_maps
from yoao.tasks.segmentation.goal import IGNORED, PixelGoal, by_class, class_counts
from yoao.tasks.segmentation.overlays import overlay
from yoao.tasks.segmentation.segmenter import Segmenter
from yoao.tasks.shrinking import shrinking

OWN_ANSWER = -2  # in place of a truth that was not given
CHUNK_ENTRIES = 2**20  # of its inputs. The logits are up to fifty times as many.
CLASSES_NAMED = 4  # in a caption


@dataclass(frozen=True)
class Segmentation(Task):
    """A class for each pixel. The truth is (N, H, W); so are targets, or they are one class.

    Example:
        >>> yoao.evaluate(model, images, maps, task=Segmentation(), eps=2 / 255).metrics

    Args:
        share: An input is fooled once this share of its pixels is wrong, or is at the target.
        ignore: The label of pixels that do not count. Nor do those with a negative one.
    """

    share: float = 0.99
    ignore: int = 255

    graded, accuracy, searched_by = True, "pixel_accuracy", "adam-pgd"
    searched_steps = 40  # Fewer leave more pixels right than 300 steps of CosPGD do.

    def __post_init__(self) -> None:
        if not (isinstance(self.share, Real) and 0 < self.share <= 1):
            raise InputError(f"share is above 0 and at most 1, such as 0.99, not {self.share!r}.")
        if not isinstance(self.ignore, Integral):
            raise InputError(f"ignore is one label, such as 255 or -1, not {self.ignore!r}.")

    def describe(self, targeted: bool) -> str:
        return f"{100 * self.share:g}% of the pixels are {'at the target' if targeted else 'wrong'}"

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> Segmenter:
        return Segmenter(model, normalize, device)

    def goal(self, clean: Tensor, request: Request) -> PixelGoal:
        truth, targets = request.labels, request.targets
        assert truth is not None
        logits = by_class(clean, truth)
        self.check_classes("label", truth, logits.shape[1])
        if (truth == OWN_ANSWER).any():
            truth = logits.max(1).indices
        if targets is not None:
            self.check_classes("target", targets, logits.shape[1])
        return PixelGoal.at(clean, truth, targets, self.share)

    def checked(self, values: Tensor, role: str) -> Tensor:
        if values.is_complex() or (values.is_floating_point() and (values % 1 != 0).any()):
            raise InputError(
                f"The {role} must be class indices, but are not whole numbers; if ToTensor made "
                "them, multiply by 255 and round."
            )
        if role == "labels" and values.ndim < 2:
            raise InputError(
                "A segmenter's labels are maps, (N, H, W), not a class for each image."
            )
        return torch.atleast_1d(values[None] if role == "targets" and values.ndim == 2 else values)

    def prepared(self, oracle: Oracle, request: Request) -> Request:
        """With flat maps, in which every pixel that does not count is IGNORED."""
        size, places = oracle.shape[1:], request.places

        def flat(maps: Tensor, role: str) -> Tensor:
            if maps.ndim > 1 and maps.shape[1:] not in (size, (1, *size)):
                raise InputError(
                    f"The {role} have shape {tuple(maps.shape[1:])} for each input of shape "
                    f"{tuple(oracle.shape)}; pass a class index for each of its pixels."
                )
            maps = maps.long().reshape(len(maps), -1).expand(len(places), size.numel())
            return maps.masked_fill((maps == self.ignore) | (maps < 0), IGNORED)

        unknown = places.new_full((len(places), size.numel()), OWN_ANSWER)
        truth = unknown if request.labels is None else flat(request.labels, "labels")
        targets = None if request.targets is None else flat(request.targets, "targets")
        return replace(request, labels=truth, targets=targets)

    @staticmethod
    def check_classes(role: str, maps: Tensor, classes: int) -> None:
        if maps.numel() and (highest := int(maps.max())) >= classes:
            raise InputError(
                f"There is a {role} {highest}, but the model has {classes} classes; number them "
                f"from 0 to {classes - 1}, or if those pixels do not count, give it as `ignore`."
            )

    def examine(self, oracle: Oracle, x: Tensor, request: Request, thorough: bool) -> None:
        super().examine(oracle, x, request, thorough)
        given = [] if request.labels is None else request.labels.unique().tolist()
        if self.ignore == 255 and given in ([0, 255], [IGNORED, 0]):
            pixels = oracle.shape[1:].numel()
            if oracle.draw(x[:1], request.places[:1] * 0).shape[1] == 2 * pixels:
                raise InputError(
                    "The maps hold only 0 and 255, and 255 is ignored; for two classes pass "
                    "maps // 255."
                )

    @classmethod
    def is_shown_by(cls, truth: Tensor) -> bool:
        maps = truth.ndim == 3 or (truth.ndim == 4 and truth.shape[1] == 1)
        return maps and min(truth.shape[-2:]) > 1 and not truth.is_floating_point()

    def load(self, path: Path, labels: Path | None, columns: Any, request: Any) -> Any:
        def count(shape: Sequence[int]) -> int:
            network = Segmenter(request.model, None, torch.device("cpu"))
            with network.borrowed(seed=0):
                output = network(torch.zeros(1, *shape, device=network.device))
            return output.shape[1] // torch.Size(shape[1:]).numel()

        return load_maps(path, labels, request, self.ignore, columns.label_offset, count)

    def read_targets(self, text: str, data: Any, model: Model) -> Any:
        if text.endswith(".npy"):
            return None
        found = look_up([text], class_names_of(model, data))
        if found or is_index(text):
            return torch.tensor([found[text] if found else int(text)])
        raise InputError(
            f"The model has no single class named {text!r}; give its index, or maps as a .npy file."
        )

    def usual_method(self, budgeted: bool) -> str:
        return "adam-pgd" if budgeted else "tight"

    def version_of(self, method: str) -> Callable[..., Tensor] | None:
        return shrinking if method == "tight" else None

    def most_rows(self, entries: int) -> int:
        return max(CHUNK_ENTRIES // entries, 1)

    def figures(self, goal: PixelGoal, output: Tensor) -> dict[str, Tensor]:
        found, maps = (
            goal.classes(output),
            {"pixel_accuracy": goal.truth, "target_rate": goal.targets},
        )
        return {
            name: (found == aim).sum(1) / (aim != IGNORED).sum(1).clamp(min=1)
            for name, aim in maps.items()
            if aim is not None
        }

    def tally(self, goal: PixelGoal, output: Tensor) -> dict[str, Tensor]:
        truth, classes = goal.truth, by_class(output, goal.truth).shape[1]
        found = goal.classes(output)
        maps = {
            "true": truth,
            "found": found.where(truth != IGNORED, IGNORED),
            "right": found.where(found == truth, IGNORED),
        }
        totals = {name: class_counts(part, classes).sum(0) for name, part in maps.items()}
        if goal.targets is not None:
            totals |= {"aimed": (goal.targets >= 0).sum(), "hit": (found == goal.targets).sum()}
        return totals

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """Over all the pixels of a run. The mean IoU is of the classes that the truth holds, so
        that an attack cannot lower it by bringing in others."""
        true, found, right = (totals[name].cpu().double() for name in ("true", "found", "right"))
        overlaps = (right / (true + found - right))[true > 0]
        figures = {"pixel_accuracy": right.sum() / true.sum(), "miou": overlaps.mean()}
        if "aimed" in totals:
            figures["target_rate"] = totals["hit"] / totals["aimed"]
        return {name: float(value) for name, value in figures.items()}

    def words(self, goal: PixelGoal, output: Tensor, names: Sequence[str]) -> list[str]:
        """The classes that cover most of each map."""
        found = goal.classes(output)
        shares = class_counts(found, by_class(output, found).shape[1]) / found.shape[1]
        largest = shares.topk(min(CLASSES_NAMED, shares.shape[1]))
        return [
            ", ".join(
                f"{class_name(names, index) or f'class {index}'} {share:.0%}"
                for share, index in zip(*row, strict=True)
                if share >= 0.005
            )
            for row in zip(largest.values.tolist(), largest.indices.tolist(), strict=True)
        ]

    def pictures(
        self, goal: PixelGoal, x: Tensor, example: Tensor, clean: Tensor, final: Tensor
    ) -> dict[str, Tensor]:
        if x.ndim != 4:
            return {}
        maps = {
            "Truth": (x, goal.truth),
            "Clean map": (x, goal.classes(clean)),
            "Attacked map": (example, goal.classes(final)),
            "Target": (x, goal.targets),
        }
        return {
            name: overlay(u[0], part[0]) for name, (u, part) in maps.items() if part is not None
        }
