"""The best point of each row so far."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from yoao.core.rows import Rows


@dataclass
class Best(Rows):
    """Lower is better: `score` may be a distance or a margin. A subclass's fields go along."""

    points: Tensor
    score: Tensor

    @classmethod
    def none(cls, x: Tensor) -> "Best":
        return Best(x.clone(), torch.full_like(x[:, 0], math.inf))

    def offer(self, rows: Tensor, other: Self) -> None:
        """`other` has an entry for each of the `rows`."""
        ours = self[rows]
        self[rows] = ours.where(other.score < ours.score, other)
