"""A model's answers to a few real inputs, kept so that they can be compared later."""

import base64
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoao.core.network import Network
from yoao.core.objects import Objects
from yoao.core.outputs import are_probabilities, spread
from yoao.data.imageset import ImageSet

Answer = Callable[[Tensor], Tensor]  # from a batch, a row of numbers for each input
# The sample is as large as a few full-size images, so that identifying a model stays cheap.
ENTRIES_ASKED, FEWEST_INPUTS, MOST_INPUTS = 2**19, 2, 16
LONGEST_ANSWER, ENTRIES_KEPT = 2**15, 2**11  # Of a longer one, such as a map, a sample is kept.
DRAWS = 16  # of a model that does not answer alike twice
# Two sets of draws of one model differ by more in fewer than one entry in ten million.
STANDARD_ERRORS = 7
# As shares of a row's spread. TensorFloat-32 on another device moves a ResNet-50's by 0.005.
ROUNDING, ROUNDING_ACROSS_DEVICES = 1e-3, 2e-2
WAVES = 32  # the length of a detector's row: enough that no moved box leaves it unchanged


def sample_of(data: ImageSet) -> list[Tensor]:
    """Batches of inputs from all over the data. Large images are dear, so there are fewer."""
    fitting = 0 if data.own_sizes else ENTRIES_ASKED // math.prod(data.shape)
    count = min(max(fitting, FEWEST_INPUTS), MOST_INPUTS, len(data))
    rows = torch.linspace(0, len(data) - 1, count).round().long().tolist()
    batches = [[row] for row in rows] if data.own_sizes else [rows]
    return [data.read(batch).inputs.nan_to_num(0, 0, 0) for batch in batches]


def scores_of(classifier: Network, x: Tensor) -> Tensor:
    """The model's own output. Probabilities near 0 and 1 differ only in their logarithms."""
    scores = classifier.answer(x).flatten(1)
    if scores.shape[1] > LONGEST_ANSWER:
        scores = scores[:, :: scores.shape[1] // ENTRIES_KEPT | 1]
    return scores.clamp(min=1e-30).log() if are_probabilities(scores) else scores


def row_of_detections(found: Objects, size: Sequence[int]) -> Tensor:
    """A row of fixed length that moves with each box, label and score, but not with their order.

    Each detection adds waves of its place and class. Faint ones add little, since rounding decides
    whether they are reported at all.
    """
    corners = found.boxes.double() / max(size)
    features = torch.cat([corners, found.labels[:, None]], 1)
    frequencies = 16 * torch.arange(5.0 * WAVES).double().square().sin().view(5, WAVES)
    return (found.scores.double().square() @ (features @ frequencies).cos()).float()[None]


def record(answer: Answer, batches: Sequence[Tensor], device: torch.device) -> dict[str, Any]:
    """Every entry of the answers. For a random model, each entry's mean and deviation.

    A model is "coupled" if an input's answer depends on the others in its batch.
    """

    def draw() -> Tensor:
        return torch.cat([answer(batch.to(device)).cpu() for batch in batches])

    def finite(draws: list[Tensor]) -> Tensor:
        return torch.stack(draws).float().nan_to_num(0).clamp(-1e9, 1e9)

    draws = [draw(), draw()]
    rounding = 4 * torch.finfo(draws[0].dtype).eps if draws[0].is_floating_point() else 0
    first, second = finite(draws)
    kept = {"device": device.type, "rounding": rounding, "shape": list(first.shape)}
    if ((first - second).abs() <= tolerance(first, ROUNDING / 10)).all():
        alone = finite([answer(batches[0][:1].to(device)).cpu()]) if len(batches[0]) > 1 else None
        share = ROUNDING if device.type == "cpu" else ROUNDING_ACROSS_DEVICES
        allowed = tolerance(first, max(share, rounding))
        coupled = alone is not None and bool(((alone - first[0]).abs() > allowed).any())
        return kept | {"coupled": coupled, "mean": packed(first)}
    deviation, mean = torch.std_mean(finite(draws + [draw() for _ in range(DRAWS - 2)]), 0)
    return kept | {"mean": packed(mean), "deviation": packed(deviation)}


def agree(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    if old["shape"] != new["shape"] or ("deviation" in old) != ("deviation" in new):
        return False
    before, now = unpacked(old, "mean"), unpacked(new, "mean")
    share = ROUNDING if old["device"] == new["device"] else ROUNDING_ACROSS_DEVICES
    allowed = tolerance(before, max(share, old["rounding"]))
    if "deviation" in old:
        a, b = unpacked(old, "deviation").square(), unpacked(new, "deviation").square()
        allowed = allowed + STANDARD_ERRORS * ((a + b) / DRAWS).sqrt()
        # Each input gives DRAWS independent squares, whose mean is this steady.
        steadiness = math.sqrt(4 / (DRAWS * len(a)))
        if (a.mean() / b.mean()).log().abs() > STANDARD_ERRORS * steadiness:
            return False
    return bool(((before - now).abs() <= allowed).all())


def tolerance(rows: Tensor, share: float) -> Tensor:
    # With a zero among them, one score alone has a spread too.
    return share * spread(torch.nn.functional.pad(rows, (0, int(rows.shape[1] == 1)))).max()


def packed(numbers: Tensor) -> str:
    return base64.b64encode(numbers.numpy().astype("<f4").tobytes()).decode()


def unpacked(kept: Mapping[str, Any], name: str) -> Tensor:
    return torch.tensor(np.frombuffer(base64.b64decode(kept[name]), "<f4")).view(kept["shape"])
