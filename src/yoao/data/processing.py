"""The processing that examples are to survive: what `survive` says, and one draw of it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from yoao.core.bypass import Bypass
from yoao.core.errors import InputError, brief
from yoao.core.network import out_of_memory
from yoao.data import treatments
from yoao.data.pictures import channels_first, to_picture
from yoao.data.treatments import Pull

Function = Callable[[Tensor], Any]  # the caller's own, from a batch of inputs to another
Survive = str | Function | Sequence[str | Function]
Range = tuple[float, float]


class Kind(NamedTuple):
    run: Callable[[Any, float], Any]  # a treatment, or if it `warps`, from a size to a warp
    strength: str  # in words
    usual: Range
    limits: Range
    warps: bool = False


# In the order in which a picture meets them, from the camera to the file.
KINDS = {
    "perspective": Kind(treatments.slant, "a distortion", (0, 0.2), (0, 0.9), warps=True),
    "rotate": Kind(treatments.turn, "an angle in degrees", (0, 10), (-180, 180), warps=True),
    "crop": Kind(treatments.crop, "the share of each side kept", (0.85, 1), (0.05, 1), warps=True),
    "blur": Kind(treatments.blur, "a deviation in pixels", (0, 1), (0, 100)),
    "brightness": Kind(treatments.brighten, "a factor", (0.8, 1.2), (0.01, 10)),
    "noise": Kind(treatments.add_noise, "a deviation such as 4/255", (0, 0.02), (0, 0.5)),
    "resize": Kind(treatments.resize, "a factor on each side", (0.7, 1.15), (0.01, 4)),
    "jpeg": Kind(treatments.jpeg, "a quality", (50, 95), (1, 100)),
    "webp": Kind(treatments.webp, "a quality", (50, 95), (1, 100)),
}
OTHER_NAMES = {"jpg": "jpeg", "rotation": "rotate"}
UP_TO = "perspective", "rotate"  # A single strength is the most, as in torchvision.
USUAL_FLOOR = 0.8
USUAL_DRAWS, MOST_DRAWS = 16, 10_000
FAR_CHANGE = 0.5  # of an input's own deviation. A flip or a shift has more, and a codec far less.
NUMBER = r"-?(?:\d{1,9}\.?\d{0,20}|\.\d{1,20})(?:e-?\d{1,2})?(?:/[1-9]\d{0,8})?"
EXAMPLE = '"jpeg:50-95,resize:0.7-1.15"'


@dataclass
class Draw:
    """One input after one draw of the processing."""

    value: Tensor  # (1, ...), in the input's own units
    warp: Tensor | None = None  # where its pixels went
    pulls: list[Pull] = field(default_factory=list)
    guessed: bool = False  # whether the identity stood in for a step that is far from it

    def pull(self, gradient: Tensor) -> Tensor:
        """From a gradient at `value` to one at the input."""
        return reduce(lambda slope, pull: pull(slope), reversed(self.pulls), gradient)


@dataclass(frozen=True)
class Processing:
    ranges: dict[str, Range]  # of the strengths, in the order of KINDS
    functions: tuple[Function, ...] = ()
    floor: float = USUAL_FLOOR  # the least survival of a success
    draws: int = USUAL_DRAWS  # for each verdict

    @classmethod
    def parse(cls, given: Any, floor: float = USUAL_FLOOR) -> "Processing":
        """`floor` holds unless `given` names another."""
        if isinstance(given, cls):
            return given
        parts = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(part, str) or callable(part) for part in parts):
            raise InputError(f"survive must be text such as {EXAMPLE}, a function, or a list.")
        terms: dict[str, str] = {}
        for term in ",".join(part for part in parts if isinstance(part, str)).lower().split(","):
            name, _, strength = "".join(term.split()).partition(":")
            if (name := OTHER_NAMES.get(name, name)) in terms:
                raise InputError(f"survive names {name} twice; give one range, as in {EXAMPLE}.")
            terms |= {name: strength} if term.strip() else {}
        if "floor" in terms:
            floor = one_number("floor", terms.pop("floor"), "a share", (0.01, 1))
        draws = one_number(
            "draws", terms.pop("draws", str(USUAL_DRAWS)), "a count", (1, MOST_DRAWS)
        )
        if unknown := [name for name in terms if name not in KINDS]:
            raise InputError(
                f"survive has no treatment {unknown[0]!r}; choose from {', '.join(KINDS)}, "
                f"as in {EXAMPLE}."
            )
        ranges = {name: range_of(name, terms[name]) for name in KINDS if name in terms}
        functions = tuple(part for part in parts if not isinstance(part, str))
        if not (ranges or functions):
            raise InputError(f"survive names no treatment; give some, as in {EXAMPLE}.")
        return cls(ranges, functions, floor, math.ceil(draws))

    def __str__(self) -> str:
        """As it would be typed, with each function's name."""
        terms = [
            f"{name}:{low:g}" + f"-{high:g}" * (high > low or name in UP_TO)
            for name, (low, high) in self.ranges.items()
        ]
        terms += [getattr(f, "__name__", type(f).__name__) for f in self.functions]
        return ",".join([*terms, f"floor:{self.floor:g}", f"draws:{self.draws}"])

    @property
    def warps(self) -> bool:
        return any(KINDS[name].warps for name in self.ranges)

    def check(self, shape: Sequence[int], bounds: Range | None) -> None:
        if self.ranges and not are_pictures(shape, bounds):
            raise InputError(
                f"{next(iter(self.ranges))} needs images of 1 or 3 channels, channels first and "
                f"within bounds, but an input has shape {tuple(shape)} and bounds={bounds}; "
                "give survive a function of your own."
            )

    def draw(
        self, x: Tensor, places: Sequence[float], bounds: Range | None, *,
        with_pulls: bool = False, any_size: bool = False,
    ) -> Draw:  # fmt: skip
        """Of one input, (1, ...). `places` say where each strength lies in its range, from 0 to 1.

        The result is brought back to the input's size, unless the model takes `any_size`.
        """
        drawn = Draw(x)
        if self.ranges:
            assert bounds
            picture = self._treat(to_picture(x[0].cpu(), bounds), places, drawn)
            if picture.size != (size := (x.shape[3], x.shape[2])) and not any_size:
                picture, pull = treatments.resize_to(picture, size)
                drawn.pulls.append(pull)
            drawn.value = values_of(picture, bounds, x)
        for function in self.functions:
            pass_through(function, drawn, with_pulls, any_size)
        return drawn

    def _treat(self, picture: Image.Image, places: Sequence[float], drawn: Draw) -> Image.Image:
        steps, warps = [], []
        for (name, (low, high)), place in zip(self.ranges.items(), places, strict=True):
            kind, strength = KINDS[name], low + place * (high - low)
            if kind.warps:
                warps.append(kind.run(picture.size, strength))
            else:
                steps.append((kind.run, strength))
        if warps:  # A camera samples its view once.
            drawn.warp = reduce(torch.matmul, reversed(warps))
            picture, pull = treatments.view(picture, drawn.warp)
            drawn.pulls.append(pull)
        for treatment, strength in steps:
            picture, pull = treatment(picture, strength)
            drawn.pulls.append(pull)
        return picture


def are_pictures(shape: Sequence[int], bounds: Range | None) -> bool:
    return bounds is not None and len(shape) == 3 and shape[0] in (1, 3)


def values_of(picture: Image.Image, bounds: Range, like: Tensor) -> Tensor:
    """As a batch of one, with the very values that its file would be read as."""
    levels = channels_first(picture)[None].to(like, memory_format=torch.contiguous_format)
    return levels.mul_(bounds[1] - bounds[0]).div_(255).add_(bounds[0])


def pass_through(function: Function, drawn: Draw, with_pull: bool, any_size: bool) -> None:
    """Where the function has no gradient, the identity stands in for it (BPDA)."""
    x = drawn.value
    inputs = x.detach().requires_grad_(with_pull)
    with torch.set_grad_enabled(with_pull):
        try:
            # A copy, since it may work in place.
            if with_pull:
                with Bypass():
                    output = function(inputs.clone())
            else:
                output = function(inputs.clone())
            output = torch.as_tensor(output).as_subclass(Tensor)
        except Exception as error:
            if out_of_memory(error):
                raise
            if with_pull:
                return pass_through(function, drawn, False, any_size)
            raise InputError(
                f"The function in survive fails on a batch of shape {tuple(x.shape)} "
                f"({brief(error)}); it must take a batch of inputs as a tensor, and return one."
            ) from error
        resized = x.ndim == output.ndim == 4 and output.shape[:2] == x.shape[:2]
        if not output.is_floating_point() or not (resized or output.shape == x.shape):
            raise InputError(
                f"The function in survive turns {x.dtype} of shape {tuple(x.shape)} into "
                f"{output.dtype} of shape {tuple(output.shape)}; return a batch in the same units."
            )
        output = output.to(x)
        if output.shape != x.shape and not any_size:
            output = F.interpolate(output, x.shape[2:], mode="bilinear", antialias=True)

    def pull(gradient: Tensor) -> Tensor:
        if output.requires_grad:
            (slope,) = torch.autograd.grad(
                output, inputs, gradient, retain_graph=True, materialize_grads=True
            )
            if slope.any():
                return slope
        drawn.guessed |= bool(gradient.any() and (output - x).std() > FAR_CHANGE * x.std())
        return gradient

    drawn.value = output.detach()
    drawn.pulls.append(pull)


def range_of(name: str, text: str) -> Range:
    kind = KINDS[name]
    if not text:
        return kind.usual
    found = re.fullmatch(f"({NUMBER})(?:-({NUMBER}))?", text)
    ends = [number(end) for end in found.groups() if end] if found else [math.nan]
    low, high = (0, abs(ends[0])) if name in UP_TO and len(ends) == 1 else (ends[0], ends[-1])
    if not kind.limits[0] <= low <= high <= kind.limits[1]:
        raise InputError(
            f"{name} takes {kind.strength}, from {kind.limits[0]:g} to {kind.limits[1]:g}, or a "
            f"rising range, not {text!r}; write it as {name}:{kind.usual[0]:g}-{kind.usual[1]:g}."
        )
    return low, high


def one_number(name: str, text: str, meaning: str, limits: Range) -> float:
    value = number(text) if re.fullmatch(NUMBER, text) else math.nan
    if not limits[0] <= value <= limits[1]:
        raise InputError(
            f"In survive, {name} is {meaning} from {limits[0]:g} to {limits[1]:g}, not {text!r}."
        )
    return value


def number(text: str) -> float:
    top, _, bottom = text.partition("/")
    return float(Fraction(top) / int(bottom or 1))
