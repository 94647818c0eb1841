"""Finds the scores behind a head that keeps their order, such as a tanh or a one-hot.

Such a head changes no decision, but it flattens the gradient and bends every margin. So the search
reads the scores that go into it. The decision is still read from what the model returns.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from yoao.core.bypass import name_of
from yoao.core.goals import column
from yoao.core.norms import TINY

TRIAL_ROWS = 24  # A head that shifts one class passes each trial row half the time.
NEAR_TIE = 1e-3  # the lead of a trial row's winner, as a share of the scores' deviation
NEARLY_SATURATED = 0.9
RULED_OUT = -1e8
CUTS = "numpy", "__array__", "tolist"  # No gradient comes back through these.
Forward = Callable[[Tensor], Tensor]  # from inputs to what the model returns for them


def leaves(arguments: Sequence[Any]) -> Iterator[Any]:
    """torch's own `tree_leaves` would take longer than a small model's pass."""
    for argument in arguments:
        if isinstance(argument, tuple | list):
            yield from leaves(argument)
        else:
            yield argument


class Taps(TorchFunctionMode):
    """Keeps each argument of the given shape that a pass hands to a torch function.

    A shape of one number, the rows, takes any number of columns.
    With `swap`, a place among those and a tensor, the pass goes on with that tensor instead.
    """

    def __init__(self, shape: tuple[int, ...], swap: tuple[int, Tensor] | None = None) -> None:
        super().__init__()
        self.shape, self.swap = shape, swap
        self.found: list[tuple[str, Tensor]] = []
        self.originals: list[Tensor] = []
        self._swapped: Tensor | None = None
        self._earlier: set[str] = set()  # the steps that made those scores, and may do so again

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        call = args, kwargs or {}
        for value in filter(self._fits, leaves((*args, *call[1].values()))):
            if self.swap and self.swap[0] == len(self.found):
                self._swapped = value.clone()
                self._earlier = {name for name, z in self.found if z.equal(value)} - {name_of(func)}
            self.found.append((name_of(func), value.clone()))  # A head may work in place.
            self.originals.append(value)
        swapping = self.swap and name_of(func) not in self._earlier
        args, kwargs = tree_map(self._replaced, call) if swapping else call
        return func(*args, **kwargs)

    def _replaced(self, value: Any) -> Any:
        """By value, since a model may work the same scores out twice."""
        if self.swap and self._swapped is not None and self._fits(value):
            return self.swap[1] if value.equal(self._swapped) else value
        return value

    def _fits(self, value: Any) -> bool:
        plain = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        matrix = plain and value.ndim == 2 and value.is_floating_point()
        return matrix and value.shape[: len(self.shape)] == self.shape


@dataclass(frozen=True)
class Head:
    """Where a head begins: at a call of `function` that has `later` more of its kind after it."""

    function: str
    later: int
    classes: int

    def logits(self, forward: Forward, inputs: Tensor) -> Tensor:
        with Taps((len(inputs), self.classes)) as taps:
            answer = forward(inputs)
        seen = [value for name, value in taps.found if name == self.function]
        if len(seen) <= self.later:  # The pass took another branch.
            return answer
        scores = seen[-1 - self.later].to(torch.promote_types(answer.dtype, torch.float32))
        return deciding_as(answer, scores)


@dataclass(frozen=True)
class Unsquash:
    """Undoes a tanh or a sigmoid whose input cannot be seen, as in a scripted model."""

    low: float  # -1 or 0

    @classmethod
    def of(cls, scores: Tensor) -> "Unsquash | None":
        """If the scores keep within its range, and press against an end of it."""
        low = -1.0 if scores.min() < 0 else 0.0
        return cls(low) if NEARLY_SATURATED < cls(low).centred(scores).abs().max() <= 1 else None

    def centred(self, scores: Tensor) -> Tensor:
        return (2 * scores.double() - 1 - self.low) / (1 - self.low)

    def logits(self, forward: Forward, inputs: Tensor) -> Tensor:
        centred = self.centred(answer := forward(inputs))
        inside = centred.clamp(-(edge := 1 - torch.finfo(answer.dtype).eps / 4), edge)
        return inside.atanh() + centred - inside


def deciding_as(answer: Tensor, scores: Tensor) -> Tensor:
    """`scores`, with the answer's class just on top. They differ where saturation makes a tie."""
    winner, plain = answer.argmax(1), scores.data
    top = plain.amax(1)
    lift = top - column(plain, winner) + 4 * torch.finfo(top.dtype).eps * top.abs() + TINY
    lift = lift.where(plain.argmax(1) != winner, 0).where(~answer.isnan().any(1), torch.nan)
    return scores.scatter_add(1, winner[:, None], lift[:, None])


def find_head(forward: Forward, x: Tensor, logits: Tensor, seen: Taps) -> Head | None:
    """The earliest scores that decide the answer, unless `logits` are as good as those.

    `seen` has watched the pass on `x` that gave `logits`.
    """
    if next(candidates(seen, logits), None) is None:
        return None
    with Taps(logits.shape) as taps:  # That first pass also showed steps that are not the model's.
        forward(x)
    for place in candidates(taps, logits):
        function, scores = taps.found[place]
        far = (follows(forward, x, place, trial, True) for trial in far_trials(scores))
        if all(far) and all(follows(forward, x, place, t, False) for t in near_ties(scores)):
            later = sum(name == function for name, _ in taps.found[place + 1 :])
            return Head(function, later, scores.shape[1])
    return None


def candidates(taps: Taps, logits: Tensor) -> Iterator[int]:
    """The places of scores that agree with the `logits`, up to the first that is no better."""
    for place, (_, scores) in enumerate(taps.found):
        earlier = zip(taps.originals[:place], taps.found, strict=False)
        known = any(same is taps.originals[place] and z.equal(scores) for same, (_, z) in earlier)
        if scores.shape == logits.shape and not known and picks_a_winner(scores, logits):
            cut = any(name in CUTS for name, _ in taps.found[place:])
            if in_proportion(scores, logits) and not cut:
                return
            yield place


def picks_a_winner(scores: Tensor, answer: Tensor) -> bool:
    return bool((column(answer, scores.argmax(1)) == answer.amax(1)).all())


def in_proportion(scores: Tensor, logits: Tensor) -> bool:
    """Whether one factor turns each gap between the scores into that between the logits."""
    finite = logits.isfinite().all(1, keepdim=True) & (logits > RULED_OUT)
    a, b = ((z - z.amax(1, keepdim=True)).double().where(finite, 0) for z in (scores, logits))
    factor = (b / a).where(a != 0, torch.nan).nanmedian()
    rounding = 8 * torch.finfo(scores.dtype).eps * logits.where(finite, 0).abs().amax(1, True)
    return bool(((b - factor * a).abs() <= 0.01 * b.abs() + rounding).all())


def far_trials(scores: Tensor) -> Iterator[Tensor]:
    """Under the real scores and over them, where any other way to the answer would take over."""
    size = 4 * scores.nan_to_num(0, 0, 0).float().abs().max().clamp(max=1e3)
    for side in -1, 1:
        yield (size * (side + torch.rand(scores.shape).to(size) / 2)).to(scores)


def near_ties(scores: Tensor) -> Iterator[Tensor]:
    size = scores.nan_to_num(0, 0, 0).float().std().clamp(1e-3, 1)
    lead = max(NEAR_TIE, 8 * torch.finfo(scores.dtype).eps) * size
    for _ in range(-(-TRIAL_ROWS // len(scores))):
        trial = torch.randn(scores.shape).to(size) * size
        best, second = trial.topk(2).indices.split(1, 1)
        yield trial.scatter(1, best, trial.gather(1, second) + lead).to(scores)


def follows(forward: Forward, x: Tensor, place: int, trial: Tensor, may_saturate: bool) -> bool:
    """Whether the answer follows the `trial`, when that is put in place of some scores."""
    with Taps(trial.shape, (place, trial.clone())):
        answer = forward(x)
    # A tie of all classes goes to the first, and an overflow to NaN.
    excused = may_saturate and not answer.nan_to_num(0, 0, 0).argmax(1).any()
    return excused or picks_a_winner(trial, answer)
