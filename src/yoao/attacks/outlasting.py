"""How many of an attack's examples outlast a few common treatments, from a small sample."""

from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from yoao.core.diagnostics import Diagnostics
from yoao.core.oracle import Cost
from yoao.core.problem import Problem
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.data import treatments
from yoao.data.pictures import to_picture
from yoao.data.processing import are_pictures, values_of

# The sample is this share of the inputs, within these limits: a few percent of a run's passes.
SAMPLED, FEWEST, MOST = 0.04, 8, 64


def shrunk_and_restored(picture: Image.Image) -> Image.Image:
    small, _ = treatments.resize(picture, 0.75, Image.Resampling.BILINEAR)
    return small.resize(picture.size, Image.Resampling.BILINEAR)


COMMON = {
    "JPEG at quality 75": lambda picture: treatments.jpeg(picture, 75)[0],
    "a resize to 75%": shrunk_and_restored,
    "a blur of 1 pixel": lambda picture: treatments.blur(picture, 1)[0],
}


def try_treatments(chunk: Problem, result: Result, start: int, count: int) -> Diagnostics:
    """On this chunk's part of the sample; it begins at `start` among `count` inputs.

    The passes are the report's and not the attack's, so they go to no input's account.
    """
    found, bounds, successes = Diagnostics(), chunk.threat.bounds, where(result.success)
    sample = min(max(round(SAMPLED * count), FEWEST), MOST)
    due = (start + len(chunk)) * sample // count - start * sample // count
    if chunk.oracle.network.opaque:  # Its passes are queries, and counted.
        return found
    if not (bounds and are_pictures(chunk.oracle.shape, bounds) and due and len(successes)):
        return found
    places = torch.linspace(0, len(successes) - 1, min(due, len(successes))).round().long()
    problem = chunk[successes[places]].using()
    problem.oracle.cost = Cost.zero(len(chunk), chunk.x.device)
    goal = replace(problem.goal, guard=None)
    pictures = [to_picture(image.cpu(), bounds) for image in result.adversarial[problem.rows]]
    for name, treat in COMMON.items():
        points = torch.cat([values_of(treat(one), bounds, chunk.x) for one in pictures])
        found.add(f"treated/{name}", len(problem))
        fooled = goal.reached(problem.oracle.draw(points.flatten(1), problem.rows))
        found.add(f"outlasted/{name}", int(fooled.sum()))
    return found


def outlasting(diagnostics: Diagnostics) -> dict[str, Any]:
    """For summary.json: the sample's size, and how many of it outlast each treatment."""
    counts = {name: diagnostics[f"outlasted/{name}"] for name in COMMON}
    tried = diagnostics[f"treated/{next(iter(COMMON))}"]
    return {"outlasting": {"size": tried, "outlast": counts}} if tried else {}
