"""Tags: a sigmoid for each output, any number of which may be on."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.bypass import LAYERS, name_of
from yoao.core.errors import InputError
from yoao.core.goals import Goal, all_within
from yoao.core.network import Model, Network, Normalize
from yoao.core.samples import as_tensor
from yoao.core.task import Request, Task
from yoao.data.classes import is_index, look_up
from yoao.data.imageset import ImageSet, class_names_of
from yoao.data.load import load
from yoao.tasks.classification.softmax import LastSquash

Outputs = Literal["auto", "logits", "probabilities"]
SURELY_PROBABILITIES = 24  # So many logits are not all between 0 and 1 by chance.
# Of the soft count, in usual leads: before a threshold, at first and at last, and past it.
FIRST_WIDTH, LAST_WIDTH, LOST_WIDTH = 1.0, 0.15, 0.1
NEARER_TAGS = 16  # Of many tags, most are far out of reach.
TAGS_NAMED = 6


class LastLayer(LastSquash):
    """Also keeps what the last linear layer gave, since that is never a probability."""

    wanted = False
    linear: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = super().__torch_function__(func, types, args, kwargs)
        if name_of(func) in LAYERS and self.wanted:
            self.linear = output.detach().clone()  # A sigmoid may follow in place.
        return output

    def gave(self, scores: Tensor) -> bool:
        return self.linear is not None and self.linear.flatten().equal(scores.flatten())


class Tagger(Network):
    """Gives a logit for each tag, whether the model returns those or their sigmoids."""

    stated: Outputs = "auto"  # by the caller
    outputs: Outputs = "auto"  # until the first answer has shown it

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.outputs == "logits":
            return super().__call__(inputs)
        with LastLayer() as squash:
            squash.wanted = self.outputs == "auto"
            scores = self.answer(inputs)
        # What went into the sigmoid has a gradient where the sigmoid itself is saturated.
        logits = squash.input_of(scores)
        exact = logits is not None and logits.sigmoid().allclose(scores, equal_nan=True)
        outside = bool(((scores < 0) | (scores > 1 + 1e-6)).any())
        if self.outputs == "auto":
            self.outputs = (
                "logits" if outside or squash.gave(scores) else self._squashed(scores, exact)
            )
        if self.outputs == "logits":
            return scores.to(inputs.dtype)
        if outside:
            raise InputError(
                "The model's outputs were taken as probabilities, but some lie outside 0 to 1; "
                "give Multilabel(outputs='logits')."
            )
        if logits is not None and exact:
            return logits.to(inputs.dtype)
        return scores.to(inputs.dtype).logit(torch.finfo(inputs.dtype).eps)

    def _squashed(self, scores: Tensor, exact: bool) -> Outputs:
        if not exact and scores.numel() < SURELY_PROBABILITIES:
            raise InputError(
                "The model's outputs lie between 0 and 1, so they may be probabilities or logits; "
                "say which, as Multilabel(outputs='probabilities') or 'logits'."
            )
        return "probabilities"

    def alongside(self, model: Model) -> "Tagger":
        other = super().alongside(model)
        other.outputs = other.stated = self.stated
        return other

    def guard(self, clean: Tensor) -> Tensor:
        """Among many tags some lie very near their thresholds, so it is no wider than need be."""
        eps = torch.finfo(self._output_dtype).eps
        share = max(self.resolution / 10, eps) if clean.is_cpu else self.resolution
        # Nearer the threshold than the last term, a sigmoid may round to it.
        return self.rounding * share * clean.abs().amax(1) + 4 * eps


@dataclass(frozen=True)
class TagGoal(Goal):
    """Turn some tag wrong, or if `wanted` is set, arrive at all of those tags.

    `truth` and `wanted` are +1 for a tag that is on, −1 for one that is off, and 0 for either.
    """

    truth: Tensor
    cuts: Tensor  # the logit of each tag's threshold
    usual_lead: Tensor  # how far the nearer tags are from theirs at x
    wanted: Tensor | None = None

    @property
    def targeted(self) -> bool:
        return self.wanted is not None

    def missed(self, output: Tensor, sides: Tensor) -> Tensor:
        """How far each logit is on the wrong side of its threshold."""
        return (sides * (self.cuts - output)).masked_fill(sides == 0, -math.inf)

    def gaps(self, output: Tensor) -> Tensor:
        return self.missed(output, self.truth)

    def margin(self, output: Tensor, temperature: Tensor | None = None) -> Tensor:
        if self.wanted is None:
            return super().margin(output, temperature)
        return self.guarded(all_within(self.missed(output, self.wanted), temperature))

    def loss(self, output: Tensor) -> Tensor:
        """The binary cross-entropy, or if untargeted its logarithm, which is never flat."""
        if self.wanted is not None:
            return -F.softplus(self.missed(output, self.wanted)).sum(1)
        gaps = self.gaps(output)
        return F.softplus(gaps.clamp(min=-20)).log().where(gaps > -20, gaps).logsumexp(1)

    def harm(self, output: Tensor) -> Tensor:
        """The number of wrong tags. Among equals, the point that is nearest to turning another."""
        gaps = self.gaps(output)
        return (gaps > 0).sum(1) + gaps.where(gaps <= 0, -math.inf).amax(1).sigmoid()

    def soft_harm(self, output: Tensor, progress: float) -> Tensor:
        """A soft count, which leaves out the tags that are lost already or out of reach."""
        width = FIRST_WIDTH * (LAST_WIDTH / FIRST_WIDTH) ** progress
        gaps = self.gaps(output) / self.usual_lead[:, None]
        widths = torch.where(gaps < 0, width, LOST_WIDTH)
        return (widths * ((gaps / widths).sigmoid() - 0.5)).sum(1)

    def valid(self, output: Tensor) -> Tensor:
        return super().valid(output) & (self.truth != 0).any(1)


@dataclass(frozen=True)
class Multilabel(Task):
    """A model with a sigmoid for each tag. An input is fooled once some tag turns wrong.

    The truth is (inputs, tags), of 0 and 1, with NaN for a tag that is not known. Without it the
    model's own tags serve. Targets have the same form, with NaN for a tag that may be either.

    Args:
        threshold: The probability above which a tag is on: one for all, or one for each tag.
        outputs: Whether the model returns logits or probabilities. "auto" finds out.
    """

    graded = separate_outputs = True
    threshold: float | Sequence[float] = 0.5
    outputs: Outputs = "auto"

    def __post_init__(self) -> None:
        cuts = as_tensor(self.threshold, "thresholds")
        if cuts.ndim > 1 or not cuts.numel() or not ((cuts > 0) & (cuts < 1)).all():
            raise InputError(
                f"threshold is a probability, such as 0.5, or one for each tag; "
                f"not {self.threshold}."
            )
        if self.outputs not in ("auto", "logits", "probabilities"):
            raise InputError(f"outputs is auto, logits or probabilities, not {self.outputs!r}.")

    def goal(self, clean: Tensor, request: Request) -> TagGoal:
        cuts = as_tensor(self.threshold, "thresholds").double().logit().to(clean).reshape(-1)
        if len(cuts) not in (1, tags := clean.shape[1]):
            raise InputError(f"There are {len(cuts)} thresholds for the model's {tags} tags.")

        def sides(values: Tensor, role: str) -> Tensor:
            if values.shape[1] != tags:
                raise InputError(
                    f"The {role} have {values.shape[1]} tags, but the model has {tags}; "
                    "it is multi-label, so give a 0 or a 1 for each of its outputs."
                )
            return (2 * values - 1).nan_to_num(0).to(clean)

        truth = sides(
            (clean > cuts).float() if request.labels is None else request.labels, "labels"
        )
        wanted = None if request.targets is None else sides(request.targets, "targets")
        leads = (clean - cuts).abs().topk(min(NEARER_TAGS, tags), largest=False).values
        return TagGoal(truth, cuts.expand_as(clean), leads.median(1).values + 1e-6, wanted)

    def describe(self, targeted: bool) -> str:
        one = as_tensor(self.threshold, "thresholds").squeeze()
        cut = "its own threshold" if one.ndim else f"a threshold of {float(one):g}"
        return f"{'the chosen tags' if targeted else 'some tag turns wrong'}, at {cut}"

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> Tagger:
        tagger = Tagger(model, normalize, device)
        tagger.outputs = tagger.stated = self.outputs
        return tagger

    def checked(self, values: Tensor, role: str) -> Tensor:
        tags = torch.atleast_2d(values) if role == "targets" else torch.atleast_1d(values)
        tags = tags.reshape(len(tags), -1).float()
        if len(odd := tags[(tags != 0) & (tags != 1) & ~tags.isnan()]):
            raise InputError(
                f"The {role} hold {float(odd[0]):g}, but a multi-label model's tags are rows of 0 "
                "and 1, with NaN for one that does not count; turn indices or −1 into such rows."
            )
        if role == "targets" and tags.isnan().all(1).any():
            raise InputError("A row of the targets is all NaN; ask for at least one tag.")
        return tags

    @classmethod
    def is_shown_by(cls, truth: Tensor) -> bool:
        """Rows that are all one-hot may be a classifier's."""
        if truth.ndim != 2 or truth.shape[1] < 2:
            return False
        return bool(((truth == 0) | (truth == 1)).all() and (truth.sum(1) != 1).any())

    def load(self, path: Path, labels: Path | None, columns: Any, request: Any) -> ImageSet:
        return load(path, labels, replace(columns, lists_tags=True), request)

    def read_targets(self, text: str, data: Any, model: Model) -> Tensor | None:
        """Such as "cat,-dog": the tags to turn on, and with a minus those to turn off."""
        if text.endswith(".npy"):
            return None
        names, wanted = class_names_of(model, data), {}
        for word in map(str.strip, text.split(",")):
            name = word.removeprefix("-")
            place = (look_up([name], names) or {}).get(name, int(name) if is_index(name) else None)
            if place is None or place >= len(names):
                raise InputError(
                    f"There is no tag {name!r}; give the model a `class_names` list, or give the "
                    "targets as a .npy file of 0 and 1."
                )
            wanted[place] = float(name == word)
        return torch.tensor([[wanted.get(place, math.nan) for place in range(len(names))]])

    def figures(self, goal: TagGoal, output: Tensor) -> dict[str, Tensor]:
        return {"wrong_tags": (goal.gaps(output) > 0).sum(1)}

    def tally(self, goal: TagGoal, output: Tensor) -> dict[str, Tensor]:
        wrong, on, known = goal.gaps(output) > 0, goal.truth > 0, goal.truth != 0
        counts = {"hits": on & ~wrong, "wrong": wrong, "known": known, "exact": ~wrong.any(1)}
        return {name: c.sum(0) for name, c in counts.items()} | {"count": torch.tensor(len(on))}

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        hits, wrong = totals["hits"], totals["wrong"]
        return {
            "exact_match": float(totals["exact"] / totals["count"]),
            "tag_accuracy": float(1 - wrong.sum() / totals["known"].sum()),
            "micro_f1": float(2 * hits.sum() / (2 * hits + wrong).sum()),
            "macro_f1": float((2 * hits / (2 * hits + wrong)).nanmean()),
        }

    def words(self, goal: TagGoal, output: Tensor, names: Sequence[str]) -> list[str]:
        """The tags that are on, and first those that are wrongly on or off."""

        def caption(on: list[bool], wrong: list[bool]) -> str:
            shown = sorted(
                (k for k in range(len(on)) if on[k] or wrong[k]), key=lambda k: -wrong[k]
            )
            words = [
                ("+" if on[k] else "−") * wrong[k] + (names[k] if k < len(names) else f"tag {k}")
                for k in shown[:TAGS_NAMED]
            ]
            more = f" and {len(shown) - TAGS_NAMED} more" * (len(shown) > TAGS_NAMED)
            return ", ".join(words) + more or "no tag"

        return list(map(caption, (output > goal.cuts).tolist(), (goal.gaps(output) > 0).tolist()))
