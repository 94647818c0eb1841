"""Encoders: embeddings are pushed apart, or together, by their cosine."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.core.bypass import with_gradient_of
from yoao.core.errors import InputError
from yoao.core.goals import Goal
from yoao.core.network import Model, Network, Normalize
from yoao.core.norms import L2, dot, unit
from yoao.core.oracle import Oracle
from yoao.core.samples import as_tensor
from yoao.core.task import Request, Task
from yoao.data.arrays import read_npy
from yoao.data.encoded import Request as DataRequest
from yoao.data.imageset import ImageSet, Truth
from yoao.data.load import load
from yoao.data.pairs import load_pairs, packed, references_for
from yoao.data.paths import located
from yoao.tasks.shrinking import shrinking

USUAL_AWAY, USUAL_TOWARDS = 0.5, 0.9  # cosines
TILT = 0.05  # radians; well over the error of an embedding in bfloat16
OUTPUT_NAMES = "image_embeds", "pooler_output", "embedding", "embeddings"


class Encoder(Network):
    """Its output is each input's embedding, flat."""

    def read(self, inputs: Tensor) -> Tensor:
        output = self.model(inputs)
        if isinstance(output, Mapping):
            named = [output[name] for name in OUTPUT_NAMES if output.get(name) is not None]
            output = named[:1] or list(output.values())
        parts = output if isinstance(output, tuple | list) else [output]
        if len(parts) == 1 and isinstance(found := parts[0], Tensor) and found.is_floating_point():
            found = found[None] if found.ndim == 1 == len(inputs) else found
            if found.ndim > 1 and len(found) == len(inputs) and found[0].numel() > 1:
                return found.flatten(1)
        seen = [tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
        raise InputError(
            f"The model returned {seen} for {len(inputs)} inputs; wrap it to return one tensor of "
            f"embeddings, of shape ({len(inputs)}, features)."
        )

    def guard(self, clean: Tensor) -> Tensor:
        """A margin is an angle, whatever the embedding's length."""
        return torch.full_like(clean[:, 0], self.rounding * self.resolution)


@dataclass(frozen=True)
class AngleGoal(Goal):
    """Bring the angle to each row's reference under `angle` where `towards`, and elsewhere over it.

    Unlike the cosine, the angle grows in proportion to a small perturbation.
    """

    references: Tensor  # of length one
    towards: Tensor
    angle: float
    shown: Tensor | None = None  # the inputs that the references are of, if they were given

    @property
    def targeted(self) -> bool:
        return bool(self.towards.all())

    def gaps(self, output: Tensor) -> Tensor:
        angles = between(embeddings := unit(output)[0], self.references)
        if output.requires_grad:
            # At the reference itself no direction is steepest, so one that lies a little aside
            # gives the gradient. From there, the steps are a power iteration.
            noise = torch.randn(output.shape[1], generator=torch.Generator().manual_seed(0))
            tilt = TILT * ((angles < TILT) & ~self.towards)[:, None] * unit(noise.to(output))[0]
            angles = with_gradient_of(angles, between(embeddings, unit(self.references + tilt)[0]))
        return ((angles - self.angle) * (1 - 2 * self.towards.to(angles)))[:, None]

    def cosines(self, output: Tensor) -> Tensor:
        return dot(unit(output)[0], self.references).clamp(-1, 1)

    def valid(self, output: Tensor) -> Tensor:
        """An embedding of zeros has no direction."""
        return super().valid(output) & output.any(1) & (L2().size(self.references) > 0.5)

    def scale(self, clean: Tensor) -> Tensor:
        return torch.ones_like(clean[:, 0])


def between(a: Tensor, b: Tensor) -> Tensor:
    """The angle of two unit vectors, by Kahan's formula, which is exact near 0 too."""
    return 2 * torch.atan2(L2().size(a - b), L2().size(a + b))


@dataclass(frozen=True)
class References(Request):
    """A request whose references have been through the model."""

    shown: Tensor | None = None
    same: Tensor | None = None

    def __getitem__(self, rows: Tensor) -> "References":
        parts: Any = {name: v[rows] for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **parts)


class Comparing(Task):
    """What the tasks of an encoder share."""

    graded, searched_by = True, "adam-pgd"

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> Encoder:
        return Encoder(model, normalize, device)

    def usual_method(self, budgeted: bool) -> str:
        return "adam-pgd" if budgeted else "tight"

    def version_of(self, method: str) -> Callable[..., Tensor] | None:
        return shrinking if method == "tight" else None

    def figures(self, goal: AngleGoal, output: Tensor) -> dict[str, Tensor]:
        return {"cosine": goal.cosines(output)}

    def pictures(
        self, goal: AngleGoal, x: Tensor, example: Tensor, clean: Tensor, final: Tensor
    ) -> dict[str, Tensor]:
        if goal.shown is None or goal.shown.ndim != 4 or goal.shown.shape[1] not in (1, 3):
            return {}
        image = goal.shown[0].expand(3, -1, -1)
        low, high = image.min().clamp(max=0), image.max().clamp(min=1)  # if it is in other units
        return {"Compared with": (image - low) / (high - low)}


@dataclass(frozen=True)
class Embedding(Comparing):
    """Push each input away from its truth, or from itself, or with `targets` towards those.

    The truth and the targets are embeddings, (N, D), or images like the inputs.

    Example:
        >>> yoao.attack(encoder, images, targets=others, task=Embedding(cosine=0.9), eps=4 / 255)

    Args:
        cosine: What the cosine has to fall under, by default 0.5; or with targets, what it has to
            rise over, by default 0.9.
    """

    cosine: float | None = None

    def __post_init__(self) -> None:
        if self.cosine is not None:
            check_cosine(self.cosine)

    def threshold(self, targeted: bool) -> float:
        usual = USUAL_TOWARDS if targeted else USUAL_AWAY
        return usual if self.cosine is None else self.cosine

    def describe(self, targeted: bool) -> str:
        way = "the target rises over" if targeted else "the reference falls under"
        return f"the cosine to {way} {self.threshold(targeted):g}"

    def goal(self, clean: Tensor, request: Request) -> AngleGoal:
        targeted = request.targets is not None
        given = request.targets if targeted else request.labels
        references = clean.detach() if given is None else given.to(clean)
        if references.shape[1] != clean.shape[1]:
            raise InputError(
                f"The {'targets' if targeted else 'references'} have {references.shape[1]} "
                f"features, and the model's embeddings {clean.shape[1]}; make them with this model."
            )
        towards = torch.full_like(clean[:, 0], targeted, dtype=torch.bool)
        angle, shown = math.acos(self.threshold(targeted)), getattr(request, "shown", None)
        return AngleGoal(unit(references)[0], towards, angle, shown)

    def checked(self, values: Tensor, role: str) -> Tensor:
        values = values[None] if role == "targets" and values.ndim in (1, 3) else values
        if values.ndim < 2 or not values.is_floating_point():
            raise InputError(
                f"An encoder's {role} are embeddings, (N, D), or images like the inputs, and not "
                "classes; without any, each input is pushed away from its own embedding."
            )
        return values

    def prepared(self, oracle: Oracle, request: Request) -> Request:
        role = "labels" if request.targets is None else "targets"
        if (given := getattr(request, role)) is None or given.ndim == 2:
            return request
        if given.shape[1:] != oracle.shape:
            raise InputError(
                f"The {role} have shape {tuple(given.shape[1:])} for each input; pass embeddings, "
                f"(N, D), or images of the inputs' shape, {tuple(oracle.shape)}."
            )
        changed: Any = {role: embedded(oracle, given), "shown": given}
        return References(**vars(request) | changed)

    def load(self, path: Path, labels: Path | None, columns: Any, request: Any) -> Any:
        """Classes say nothing here. `labels` may hold each input's reference."""
        given = labels and str(labels).lower() != "none"
        if given and labels and (labels.expanduser().is_dir() or labels.suffix.lower() == ".npy"):
            if str(path).lower().endswith(".npy"):
                return None
            data = self.load(path, None, columns, replace(request, limit=None))
            return data.mapped(partial(with_references, labels, request)).limited(request.limit)
        if not given and Path(path).expanduser().is_dir():
            labels = Path("none")
        data = load(
            path, labels, columns, replace(request, truth=partial(as_tensor, name="labels"))
        )
        classes = data.truth and data.truth.read([0]).numel() == 1
        return data.mapped(lambda part: replace(part, truth=None)) if classes else data

    def read_targets(self, text: str, data: Any, model: Model) -> Any:
        if text.endswith(".npy"):
            return None
        return references_for(data, Path(text), DataRequest(model)).read(slice(None)).inputs


def with_references(path: Path, request: DataRequest, data: ImageSet) -> ImageSet:
    """From a folder of images, or from a file of embeddings in the order of the inputs."""
    if (path := located(path)).is_dir():
        others = references_for(data, path, request)
        truth = Truth(lambda rows: others.read(rows).inputs, others.source)
        return replace(data, truth=truth).reading(others.files)
    rows = as_tensor(read_npy(path), "references")
    if rows.shape[:1] != (len(data),):
        raise InputError(
            f"{path} has shape {tuple(rows.shape)}, for {len(data)} images; give a row for each, "
            "in the order of their names."
        )
    return replace(data, truth=Truth.of(rows)).reading(lambda: [path])


@dataclass(frozen=True)
class Verification(Comparing):
    """Two inputs are taken for the same if their cosine is over a threshold. The first is attacked.

    The truth comes from a table, by `load_data`, or from `Verification.pairs`.

    Example:
        >>> truth = Verification.pairs(partners, same)
        >>> yoao.evaluate(encoder, images, truth, task=Verification(cosine=0.4), eps=1 / 255)

    Args:
        cosine: The threshold of the system that is measured.
    """

    cosine: float

    takes_targets = False

    def __post_init__(self) -> None:
        check_cosine(self.cosine)

    @staticmethod
    def pairs(partners: Any, same: Any) -> Tensor:
        """The truth, from the inputs to compare with and from whether each shows the same."""
        partners, same = as_tensor(partners, "partners"), as_tensor(same, "verdicts")
        if (
            partners.ndim < 2
            or not partners.is_floating_point()
            or same.shape != partners.shape[:1]
        ):
            raise InputError(
                "Pass the partners as a batch like the inputs, and one True or False for each."
            )
        return packed(partners, same)

    def describe(self, targeted: bool) -> str:
        return f"the pair is judged wrongly at a cosine of {self.cosine:g}"

    def goal(self, clean: Tensor, request: Request) -> AngleGoal:
        assert isinstance(request, References)
        assert request.labels is not None and request.same is not None
        references = unit(request.labels.to(clean))[0]
        return AngleGoal(references, ~request.same, math.acos(self.cosine), request.shown)

    def prepared(self, oracle: Oracle, request: Request) -> References:
        truth = request.labels
        if (
            truth is None
            or truth.shape[1:] != (1 + oracle.shape.numel(),)
            or not ((truth[:, 0] == 0) | (truth[:, 0] == 1)).all()
        ):
            raise InputError(
                "Verification needs each input's partner, of the same shape, and whether the two "
                "are the same; pass Verification.pairs(partners, same), or load a table of pairs."
            )
        shown = truth[:, 1:].unflatten(1, oracle.shape)
        return References(
            request.places, embedded(oracle, shown), shown=shown, same=truth[:, 0] > 0
        )

    def load(self, path: Path, labels: Path | None, columns: Any, request: Any) -> ImageSet:
        return load_pairs(path, labels, request)

    def figures(self, goal: AngleGoal, output: Tensor) -> dict[str, Tensor]:
        return {"cosine": goal.cosines(output), "accepted": self._accepted(goal, output).long()}

    def tally(self, goal: AngleGoal, output: Tensor) -> dict[str, Tensor]:
        kinds = 2 * goal.towards + self._accepted(goal, output)
        return {"pairs": kinds.bincount(minlength=4)}

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        rejected, accepted, refused, let_in = totals["pairs"].tolist()
        shares = {
            "verification_accuracy": (accepted + refused, rejected + let_in),
            "false_reject_rate": (rejected, accepted),
            "false_accept_rate": (let_in, refused),
        }
        return {name: some / (some + rest) for name, (some, rest) in shares.items() if some + rest}

    def words(self, goal: AngleGoal, output: Tensor, names: Sequence[str]) -> list[str]:
        verdicts = self._accepted(goal, output).tolist()
        return [
            f"{'same' if accepted else 'different'}, cosine {cosine:.3f}"
            for accepted, cosine in zip(verdicts, goal.cosines(output).tolist(), strict=True)
        ]

    def _accepted(self, goal: AngleGoal, output: Tensor) -> Tensor:
        return goal.cosines(output) > self.cosine


def embedded(oracle: Oracle, inputs: Tensor) -> Tensor:
    """Of a chunk's references. An image that could not be read gives NaN."""
    x, rows = inputs.flatten(1), torch.arange(len(inputs), device=inputs.device)
    if not x.stride(0):  # One serves all.
        x, rows = x[:1], rows[:1]
    found = oracle.outputs(x.nan_to_num(0, 0, 0).contiguous(), rows)
    return found.where(x.isfinite().all(1, keepdim=True), math.nan).expand(len(inputs), -1)


def check_cosine(cosine: Any) -> None:
    if not (isinstance(cosine, Real) and -1 < float(cosine) < 1):
        raise InputError(f"cosine must lie between -1 and 1, such as 0.5, not {cosine!r}.")
