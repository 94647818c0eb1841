"""What counts as success against a segmenter: so large a share of the pixels has changed sides."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.bypass import with_gradient_of
from yoao.core.goals import NO_OBJECTS, Goal
from yoao.core.norms import TINY

IGNORED = -1
# Temperatures are shares of an image's mean margin. These were tuned on other images than the
# benchmarks', on a linear head on DINOv2 and on a hardened convolutional network.
FIRST_WARMTH, LAST_WARMTH = 0.15, 0.007  # of the soft count, over a search
FIRST_TAIL, LAST_TAIL = 1.25, 2.0  # Late in a search, the sure pixels are given up.
USUAL_WARMTH = 0.1  # for the methods that have no schedule
BALANCE = 0.35  # the power of its class's area that a pixel's weight is divided by
NEARLY_ALL = 0.9  # the share from which the borders between classes matter
HANDICAP = 15  # of the classes that an image holds, in temperatures over COLD
COLD = 0.012  # where a search for the least norm ends, and its gradient is the margins' own


@dataclass(frozen=True)
class PixelGoal(Goal):
    """`share` of the pixels that count are to leave their `truth`, or to arrive at `targets`.

    Maps are flat, (rows, pixels). Each pixel has a margin of its own, negative where it has changed
    sides. The goal has one boundary: the margin of the last pixel that is needed.
    """

    truth: Tensor
    targets: Tensor | None
    share: float
    usual_margin: Tensor  # the mean magnitude over each image, at x
    weights: Tensor  # of each pixel in the soft count; 0 where it is ignored

    @classmethod
    def at(cls, clean: Tensor, truth: Tensor, targets: Tensor | None, share: float) -> "PixelGoal":
        aim = truth if targets is None else targets
        counted = aim != IGNORED
        margins = Pixels.of(clean, aim, False).margins().abs().nan_to_num(0, 0, 0)
        usual = (margins * counted).sum(1) / counted.sum(1).clamp(min=1)
        # mIoU gives a small class the weight of a large one, and accuracy weighs by area.
        areas = class_counts(aim, clean.shape[1] // aim.shape[1]).to(clean)
        weights = counted * areas.gather(1, aim.clamp(min=0)).clamp(min=1) ** -BALANCE
        weights /= weights.sum(1, keepdim=True).clamp(min=TINY)
        return cls(truth, targets, share, usual.where(usual > 0, 1), weights)

    @property
    def targeted(self) -> bool:
        return self.targets is not None

    @property
    def aim(self) -> Tensor:
        return self.truth if self.targets is None else self.targets

    def gaps(self, output: Tensor) -> Tensor:
        return -self._last_needed(output, None)[:, None]

    def margin(self, output: Tensor, temperature: Tensor | None = None) -> Tensor:
        return self.guarded(self._last_needed(output, temperature))

    def loss(self, output: Tensor) -> Tensor:
        return self._soft_count(output, USUAL_WARMTH, FIRST_TAIL)

    def harm(self, output: Tensor) -> Tensor:
        """The share of the pixels that have changed sides, weighted as in the soft count."""
        logits = by_class(output, self.aim)
        ahead = logits.gather(1, self.aim.clamp(min=0)[:, None])[:, 0] >= logits.amax(1)
        return (self.weights * (ahead == self.targeted)).sum(1)

    def soft_harm(self, output: Tensor, progress: float) -> Tensor:
        warmth = FIRST_WARMTH * (LAST_WARMTH / FIRST_WARMTH) ** progress
        return self._soft_count(output, warmth, FIRST_TAIL + (LAST_TAIL - FIRST_TAIL) * progress)

    def valid(self, output: Tensor) -> Tensor:
        return output.sum(1).isfinite()

    def scale(self, clean: Tensor) -> Tensor:
        return self.usual_margin

    def status(self, clean: Tensor) -> Tensor:
        return super().status(clean).where((self.aim != IGNORED).any(1), NO_OBJECTS)

    def classes(self, output: Tensor) -> Tensor:
        return by_class(output, self.truth).max(1).indices

    def _last_needed(self, output: Tensor, temperature: Tensor | None) -> Tensor:
        """Its gradient is that of the pixels that are needed, the more the further they lag."""
        counted, pixels = self.aim != IGNORED, Pixels.of(output, self.aim, self.targeted)
        margins = pixels.margins().masked_fill_(~counted, -math.inf)
        count = counted.sum(1).cpu().double()
        spare = (count - (self.share * count - 1e-6).ceil().clamp(min=1)).long().clamp(min=0)
        hardest = margins.topk(1 + max(spare.tolist(), default=0)).values
        last = hardest.gather(1, spare := spare[:, None].to(output.device)).nan_to_num(
            math.nan, math.inf, 0
        )
        if not output.requires_grad:
            return last[:, 0]
        temperature = USUAL_WARMTH * self.usual_margin if temperature is None else temperature
        weights = F.softplus((margins.minimum(last) - last.clamp(max=0)) / temperature[:, None])
        # A pixel that is not needed now may turn out to be the cheaper one, so it pulls a little.
        weights /= 1 + (margins - last).clamp_(min=0) / temperature[:, None]
        if self.share > NEARLY_ALL and not self.targeted:
            # Where two true classes swap, the pixels along their border stay right. So at first
            # the pixels are steered to classes that the image does not hold.
            handicap = HANDICAP * (temperature - COLD * self.usual_margin).clamp(min=0)
            present = class_counts(self.truth, pixels.logits.shape[1]) > spare
            pixels.rivals.sub_((handicap[:, None] * present)[..., None])
        weights /= weights.sum(1, keepdim=True).clamp(min=TINY)
        # Likewise the nearest rival need not be the highest, so at first many share the pull.
        warmer = (temperature / (COLD * self.usual_margin)).sqrt()
        return with_gradient_of(last[:, 0], pixels.pull(weights, warmer * temperature))

    def _soft_count(self, output: Tensor, warmth: float, tail: float) -> Tensor:
        """Of the pixels that have changed sides, up to a constant.

        A pixel at margin m pulls with σ(2m/T) / (1 + m⁺/T)^tail. A sigmoid's pull would die out on
        both sides, and leave the sure pixels be; the cross-entropy's is spent on those that are
        lost already, or out of reach. The value has nearly that slope.
        """
        temperature = warmth * self.usual_margin
        pixels = Pixels.of(output, self.aim, self.targeted)
        z = pixels.margins() / temperature[:, None]
        left = (1 + F.softplus(z, beta=2)) ** (1 - tail)
        value = temperature / (tail - 1) * (self.weights * left).sum(1)
        if not output.requires_grad:
            return value
        pulls = self.weights * (2 * z).sigmoid_() / (1 + z.clamp(min=0)) ** tail
        return with_gradient_of(value, -pixels.pull(pulls, temperature))


@dataclass(frozen=True)
class Pixels:
    """Each pixel's own class, which is its truth or its target, against the others."""

    logits: Tensor  # (rows, classes, pixels)
    own: Tensor
    rivals: Tensor  # a copy of the logits, without the own class or a gradient
    sign: int  # of the own class's logit in a margin

    @classmethod
    def of(cls, output: Tensor, maps: Tensor, targeted: bool) -> "Pixels":
        logits, own = by_class(output, maps), maps.clamp(min=0)[:, None]
        return cls(logits, own, logits.detach().scatter(1, own, -math.inf), -1 if targeted else 1)

    def margins(self) -> Tensor:
        return self.sign * (self.logits.detach().gather(1, self.own)[:, 0] - self.rivals.amax(1))

    def pull(self, weights: Tensor, temperature: Tensor) -> Tensor:
        """Has the gradient of the weighted sum of the margins, each to a soft maximum of rivals."""
        # Clamped, as an exponential that underflows is many times slower.
        behind = (self.rivals - self.rivals.amax(1, keepdim=True)).div_(temperature[:, None, None])
        shares = behind.clamp_(min=-30).exp_()
        shares = shares.div_(shares.sum(1, keepdim=True)).scatter_(1, self.own, -1)
        return (shares.mul_(-self.sign * weights[:, None]) * self.logits).sum((1, 2))


def by_class(output: Tensor, maps: Tensor) -> Tensor:
    """(rows, classes, pixels)."""
    return output.unflatten(1, (-1, maps.shape[1]))


def class_counts(maps: Tensor, classes: int) -> Tensor:
    """(rows, classes). Ignored pixels count for none."""
    counts = maps.new_zeros(len(maps), classes + 1)
    return counts.scatter_add_(1, maps - IGNORED, torch.ones_like(maps))[:, 1:]
