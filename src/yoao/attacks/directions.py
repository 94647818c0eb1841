"""Random directions of several kinds, and how strongly the model responds to each kind.

Networks differ widely in that. A CIFAR ResNet's gradient has a hundred times the energy in fine
grey patterns that it has in coarse ones, a hardened one's is the reverse, and an ImageNet model's
is strongest in coarse patterns of colour. So no kind is favoured in advance.
"""

from itertools import pairwise

import torch
from torch import Tensor

from yoao.attacks.guidance import gradient_near, is_photo, substitutes_of
from yoao.core.goals import Output
from yoao.core.norms import dot, unit
from yoao.core.problem import Problem
from yoao.core.rows import where

BAND_EDGES = 0, 0.06, 0.12, 0.25, 0.5, 0.75, 1, 2  # as shares of the highest frequency on an axis
FEWEST_WAVES = 24  # in a band. A smaller one would be used up at once, and joins the next.
COLOURS = (1, 1, 1), (1, 0, -1), (1, -2, 1)  # grey, red against blue, green against magenta
EDGE_WEIGHT = 0.7  # against the centre of a photo, where models look most

# Deviations of the logarithm of a slope: at first, and what each query adds to them.
KIND_SPREAD, ROW_SPREAD, COMMON_SPREAD = 0.7, 0.5, 0.7
KIND_DRIFT, ROW_DRIFT = 0.02, 0.015
SUBSTITUTE_LEAD = 1.0  # over noise, in that logarithm, until the answers say otherwise
VARIETY = 0.15  # Kinds that are so near the steepest share its turns.


class Directions:
    """The kinds are numbered: each band of frequencies in each colour, and then each substitute.

    Inputs that are not photos have one band, of white noise.
    """

    def __init__(self, problem: Problem) -> None:
        shape, x = problem.oracle.shape, problem.x
        self.substitutes, self.is_photo = substitutes_of(problem), is_photo(shape)
        self.bands, self.colours = x.new_ones(1, 1, 1), x.new_ones(1, 1)
        if self.is_photo:
            self.bands = frequency_bands(*shape[1:]).to(x)
            self.colours = x.new_tensor(COLOURS) if shape[0] == 3 else torch.eye(shape[0]).to(x)
            down, across = (torch.linspace(-1, 1, side).to(x) ** 2 for side in shape[1:])
            self.weights = EDGE_WEIGHT ** (down[:, None] + across)
        self.own = len(self.bands) * len(self.colours)
        self.count = self.own + len(self.substitutes)

    def likeness(self) -> Tensor:
        """The correlation that is expected between the responses to two kinds."""
        kinds = torch.arange(self.own)
        band, colour = kinds % len(self.bands), kinds // len(self.bands)
        near, grey = (-((band[:, None] - band) ** 2) / 4).exp(), colour == 0
        same = 0.2 + 0.5 * (grey[:, None] == grey) + 0.3 * (colour[:, None] == colour)
        return torch.block_diag(near * same, torch.eye(len(self.substitutes)))

    def noise(self, problem: Problem, kinds: Tensor | None = None) -> Tensor:
        """A unit direction for each row, by default of a random kind."""
        if not self.is_photo:
            return unit(problem.threat.masked(torch.randn(problem.x.shape).to(problem.x)))[0]
        kinds = torch.randint(self.own, (len(problem),)) if kinds is None else kinds
        bands, colours = self.bands[kinds % len(self.bands)], self.colours[kinds // len(self.bands)]
        waves = torch.view_as_complex(torch.randn(*bands.shape, 2).to(bands))
        planes = torch.fft.irfft2(waves * bands, self.weights.shape) * self.weights
        return unit(
            problem.threat.masked(planes[:, None].mul(colours[..., None, None]).flatten(1))
        )[0]

    def across(
        self, problem: Problem, kinds: Tensor, normal: Tensor, delta: Tensor, output: Output
    ) -> Tensor:
        """Unit directions at a right angle to the `normal`, to try at the perturbation `delta`.

        `output` is an answer of the model from near there.
        """
        z = torch.empty_like(problem.x)
        if len(rows := where(kinds < self.own)):
            z[rows] = self.noise(problem[rows], kinds[rows])
        for kind, source in enumerate(self.substitutes, self.own):
            if len(rows := where(kinds == kind)):
                size = delta[rows].square().mean(1).sqrt()
                slope = gradient_near(problem[rows], [source], delta[rows], size, output[rows])
                # Either way round, or its usual success would pass for a nearer boundary.
                z[rows] = slope * random_signs(size)[:, None]
        axis = unit(normal)[0]
        return unit(z - dot(z, axis)[:, None] * axis)[0]


def random_signs(like: Tensor) -> Tensor:
    return 2 * torch.randint(2, like.shape).to(like) - 1


def frequency_bands(height: int, width: int) -> Tensor:
    """Masks for the half of a spectrum that a real image has."""
    radius = 2 * torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width))
    edges = [edge for edge in BAND_EDGES if not edge or 2 * (radius < edge).sum() >= FEWEST_WAVES]
    return torch.stack([(radius >= low) & (radius < high) for low, high in pairwise(edges)])


class Responses:
    """A Kalman filter on the logarithm of the unknown slope along a unit direction.

    That is a term for the row plus a term for the kind, which all rows share. Both drift, since a
    kind is used up as a search learns from it. So a substitute is left once it stops helping.
    """

    def __init__(self, directions: Directions, slopes: Tensor, entries: int) -> None:
        """`slopes` are a first guess for each row."""
        self.of_rows, self.row_variance = slopes.log(), torch.full_like(slopes, ROW_SPREAD**2)
        self.of_kinds = slopes.new_zeros(directions.count)
        self.of_kinds[directions.own :] = SUBSTITUTE_LEAD
        self.likeness = directions.likeness().to(slopes)
        self.covariance = KIND_SPREAD**2 * self.likeness + COMMON_SPREAD**2
        self.row_drift = ROW_DRIFT + 1 / entries  # Each query settles one entry's worth.

    def choose(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """By Thompson sampling: the steepest kind for each row, and the slope to expect."""
        values, vectors = torch.linalg.eigh(self.covariance)
        draws = torch.randn(2, len(rows), len(values)).to(values)
        sampled = self.of_kinds + (draws[0] * values.clamp(min=0).sqrt()) @ vectors.T
        kinds = (sampled + VARIETY * draws[1]).argmax(1)
        return kinds, (self.of_rows[rows] + self.of_kinds[kinds]).exp()

    def learn(self, rows: Tensor, kinds: Tensor, score: Tensor, information: Tensor) -> None:
        """From each answer's log-likelihood: its gradient, and its Fisher information."""
        score, information = score.nan_to_num(0, 0, 0), information.nan_to_num(0, 0, 0)
        damping, none = 1 / (1 + information * self.row_variance[rows]), 0 * self.of_kinds
        scores, informed = (none.index_add(0, kinds, v * damping) for v in (score, information))
        identity = torch.eye(len(none)).to(none)
        self.covariance = torch.linalg.solve(identity + self.covariance * informed, self.covariance)
        self.of_kinds += (change := self.covariance @ scores)
        self.row_variance[rows] *= damping
        self.of_rows[rows] += self.row_variance[rows] * (score - information * change[kinds])
        # Where answers tell nothing, the doubt must not grow without end.
        if self.covariance.diagonal().min() < KIND_SPREAD**2:
            self.covariance += KIND_DRIFT**2 * self.likeness
        self.row_variance[rows] = (self.row_variance[rows] + self.row_drift**2).clamp(max=1)
