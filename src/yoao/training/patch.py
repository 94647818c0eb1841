"""One patch for a whole data set, after Brown et al. 2017, and for detectors Thys et al. 2019."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.attacks.config import AttackConfig
from yoao.attacks.method import Method, free
from yoao.core.errors import InputError
from yoao.core.goals import Goal, Output
from yoao.core.norms import NORMS, TINY
from yoao.core.outputs import spread
from yoao.core.problem import Problem
from yoao.data.patches import DRAWS, on_objects, pasted, placings, rounded
from yoao.data.processing import are_pictures
from yoao.tasks.detection.task import DetectionGoal
from yoao.training.universal import Fitter

# These were tuned on ResNet-18 and ResNet-20, with a patch of a tenth of the area.
RATE, BETAS = 0.2, (0.5, 0.99)  # of Adam. The rate is a share of the range, and falls to 0.
SMOOTHING, TARGETED_SMOOTHING = 1.5, 3.5  # A patch switches most of the units that see it.
# The weight of the blurred gradient, from this side on. A turn loses a large patch's fine detail.
COARSE, COARSE_SIDE = 2.0, 64
SOFTNESS = 1 / 6  # of the logits' spread: the temperature at which a target has many rivals
# Without a target: the same, and the margin past which the images not yet fooled are left to steer.
RIVALS_SOFTNESS, ENOUGH = 0.15, 0.6
BATCH_ENTRIES, EPOCH_STEPS = 2**18, 16  # Many small steps beat a few exact ones.
# A window is this much wider than the patch, and serves for this share of the steps. It must have
# under half of the image's pixels, and a gradient with this cosine to the whole image's.
WINDOW_SIDE, WINDOW_STEPS, LEAST_AGREEMENT = 1.35, 0.8, 0.3
MOST_SIDE = 64  # of a detector's patch, which is shrunk to fit each object


def placed(problem: Problem, patch: Tensor, share: float) -> Tensor:
    """The problem's images with the patch at a fresh place: anywhere, or on each chosen object."""
    images, goal = problem.oracle.batch(problem.x), problem.goal
    if not isinstance(goal, DetectionGoal):
        warps = placings(patch, share, images.shape[2:], problem.uniform(DRAWS))
        return pasted(images, patch, warps).flatten(1)
    boxes = [own.chosen.boxes for own in goal.images]
    pairs = zip(images.split(1), boxes, strict=True)
    patched = [on_objects(x, patch, share, own, torch.rand(len(own), DRAWS)) for x, own in pairs]
    return torch.cat(patched).flatten(1)


def pasting(settings: AttackConfig, patch: Tensor, share: float) -> AttackConfig:
    """The settings of a run whose one move is to paste the patch."""

    def paste(problem: Problem) -> Tensor:
        threat = problem.threat
        return rounded(placed(problem, patch, share), threat.x, threat.range, threat.levels)

    return replace(settings, method=Method(paste, free("l0"), 0), norm=NORMS["l0"], eps=None)


class PatchFitter(Fitter):
    """`v` is the patch's own pixels. Each step sees it at a new place on each of a few images."""

    usual_steps, betas = (8, 500, 2000), BETAS
    window: int | None = None  # its side

    @property
    def share(self) -> float:
        assert self.config.patch
        return self.config.patch

    def batch_size(self) -> int:
        wanted = min(BATCH_ENTRIES // self.threat.x.shape[1], len(self.rows) // EPOCH_STEPS)
        return min(max(wanted, 2), self.batch)

    def start(self) -> Tensor:
        """Plain grey, as large as it will be seen."""
        shape = self.oracle.shape
        if not are_pictures(shape, self.threat.bounds):
            raise InputError(
                f"A patch needs images of 1 or 3 channels, channels first and within bounds, but "
                f"an input has shape {tuple(shape)}; leave patch out, and give eps."
            )
        side = self.side(max(round(math.sqrt(self.share * shape[1] * shape[2])), 1))
        return self.threat.x.new_full((shape[0], side, side), sum(self.threat.range) / 2)

    def side(self, usual: int) -> int:
        return usual

    def noise(self, v: Tensor) -> Tensor:
        generator, (low, high) = torch.Generator().manual_seed(self.batches.seed), self.threat.range
        return self.finished(low + (high - low) * torch.rand(v.shape, generator=generator))

    def finished(self, v: Tensor) -> Tensor:
        """In 8 bits, so that its PNG is the very patch that was scored."""
        return replace(self.threat, levels=256).snap(v).cpu()

    def prepare(self) -> None:
        """A network that pools over positions learns a target as well on a window, for far less."""
        (_, height, width), side = self.oracle.shape, math.ceil(WINDOW_SIDE * self.v.shape[1])
        small = 2 * side**2 < height * width and side <= min(height, width)
        if small and self.settings.targets is not None and self._agreement(side) > LEAST_AGREEMENT:
            self.window = side

    def step(self, problem: Problem) -> Tensor:
        left, share = 1 - self.done / self.steps, self.share
        if self.window and left > 1 - WINDOW_STEPS:
            _, height, width = self.oracle.shape
            down, across = (int(torch.randint(n - self.window + 1, ())) for n in (height, width))
            problem = cropped(problem, down, across, self.window)
            share *= height * width / self.window**2
        with torch.enable_grad():
            patch = self.v.detach().requires_grad_()
            points = placed(problem, patch, share)
        # The end needs the model's own gradient, and the start one that sees further.
        slope = self.slope(problem, points.detach(), min(2 * left, 1))
        (gradient,) = torch.autograd.grad(points, patch, slope)
        coarse = COARSE * min(self.v.shape[1] / COARSE_SIDE, 1)
        gradient += coarse * F.avg_pool2d(F.avg_pool2d(gradient, 3, 1, 1), 3, 1, 1)
        # One batch's gradient can be a hundred times another's, and would fill Adam's memory.
        self._latent.grad = gradient / gradient.norm().clamp(min=TINY)
        self._adam.param_groups[0]["lr"] = RATE * self.threat.span * left
        self._adam.step()
        return self._latent.clamp_(*self.threat.range).clone()

    def slope(self, problem: Problem, points: Tensor, fading: float) -> Tensor:
        """The gradient of what is to fall, at the patched images."""
        scale = spread(problem.clean).mean().clamp(min=TINY)

        def loss(goal: Goal, logits: Tensor) -> Tensor:
            if goal.targeted:
                return -goal.loss(logits / (SOFTNESS * scale))
            margin = goal.margin(logits / scale, logits.new_full((len(logits),), RIVALS_SOFTNESS))
            return margin.clamp(min=-ENOUGH)

        width = TARGETED_SMOOTHING if problem.goal.targeted else SMOOTHING
        return problem.gradient(points, loss, smoothing=width * fading)[1]

    def clean_outputs(self, rows: list[int], problem: Problem) -> Tensor:
        """A target needs no image's own class, so the first image gives the scale for all."""
        if self.settings.targets is None:
            return super().clean_outputs(rows, problem)
        if not self._clean:
            self._clean[0] = self.oracle.outputs(self.threat.x[:1].nan_to_num(0), problem.rows[:1])
        return self._clean[0].expand(len(rows), -1)

    def _agreement(self, side: int) -> float:
        """The cosine between a patch's gradients in a corner alone, and in the whole image."""
        whole, patch = self.problem_of(self.rows[:2]), self.noise(self.v).to(self.v)
        if not len(whole):
            return 0
        # Not through the tuned view, which is given up for good if a pass fails.
        whole, order = whole.using(view=None), self.network.channels_last
        images, corner = whole.oracle.batch(whole.x).clone(), cropped(whole, 0, 0, side)
        points = placed(corner, patch, patch[0].numel() / side**2)
        images[:, :, :side, :side] = corner.oracle.batch(points)
        far = whole.oracle.batch(self.slope(whole, images.flatten(1), 1))[:, :, :side, :side]
        try:
            near = self.slope(corner, points, 1)
        except Exception:  # Many models take one size only, and each says so in its own way.
            self.network.channels_last = order
            return 0
        covered = points != corner.x
        return float(F.cosine_similarity(near[covered], far.flatten(1)[covered], dim=0))


def cropped(problem: Problem, top: int, left: int, side: int) -> Problem:
    windows = problem.oracle.batch(problem.x)[:, :, top : top + side, left : left + side]
    problem = problem.using().within(replace(problem.threat, x=windows.flatten(1)))
    problem.oracle.shape = windows.shape[1:]
    return problem


class DetectorPatchFitter(PatchFitter):
    """Each step lowers the scores in one image, which has a patch on each of its chosen objects."""

    batch = 1
    usual_steps = 8, 200, 2000

    def side(self, usual: int) -> int:
        return min(usual, MOST_SIDE)

    def slope(self, problem: Problem, points: Tensor, fading: float) -> Tensor:
        def margin(output: Output, part: slice) -> Tensor:
            return problem.goal[part].margin(output)

        return problem.oracle.differentiate(points, problem.rows, margin, SMOOTHING * fading)[1]

    def problem_of(self, rows: list[int]) -> Problem:
        (row,), image = rows, self.data.read(rows).inputs
        threat, self.oracle.shape = self._threat(image), image.shape[1:]
        problem = Problem.without_clean_pass(self.oracle, DetectionGoal(()), threat)
        if not threat.x.sum().isfinite():
            return problem[problem.rows[:0]]
        if row not in self._clean:
            clean = self.oracle.outputs(threat.x, problem.rows)
            self._clean[row] = self.task.goal(clean, self._request(1))
        goal = self._clean[row]
        return replace(problem, goal=goal)[problem.rows[: int(not goal.images[0].is_moot)]]
