"""A patch on an image: turned, scaled and placed at random."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError
from yoao.core.warps import similarity, sources

DEGREES = 20  # the most that a patch is turned, either way
AREAS = 0.85, 1.15  # the least and the most that it covers, as factors on its share
ON_OBJECTS = 0.5  # It keeps to the middle half of its room in a box, whose corners are background.
DRAWS = 4  # uniform numbers for each placing: its area, its angle, and where it lies on each axis


def checked_share(share: Any) -> float:
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share < 1:
        raise InputError(
            f"patch is a share of the area, above 0 and below 1, such as 0.1, not {share!r}; "
            "a saved patch is given as `perturbation`, beside its share."
        )
    return float(share)


def placings(
    patch: Tensor, share: float, size: Sequence[int], draws: Tensor, boxes: Tensor | None = None
) -> Tensor:
    """The warps that put the patch on images of this (height, width), or on `boxes` in them."""
    frame, signed = draws.new_tensor([size[1], size[0]]), 2 * draws - 1
    corners = F.pad(frame, (2, 0))[None] if boxes is None else boxes.to(draws)
    sides, centres = corners[:, 2:] - corners[:, :2], (corners[:, 2:] + corners[:, :2] - frame) / 2
    area = share * sides.prod(1).clamp(min=1) * (AREAS[0] + (AREAS[1] - AREAS[0]) * draws[:, 0])
    zoom, degrees = (area / patch[0].numel()).sqrt(), DEGREES * signed[:, 1]
    turned = similarity(zoom, degrees, 0 * draws[:, 2:])[:, :2, :2].abs()
    room = (sides - turned @ draws.new_tensor([patch.shape[2], patch.shape[1]])).clamp(min=0) / 2
    room = room if boxes is None else ON_OBJECTS * room
    return similarity(zoom, degrees, centres + room * signed[:, 2:])


def pasted(images: Tensor, patch: Tensor, warps: Tensor) -> Tensor:
    """With the patch under each image's warp. Every other pixel stays as it is."""
    if images.ndim != 4 or images.shape[1] != len(patch):
        raise InputError(
            f"The patch has {len(patch)} channels, and an input has shape "
            f"{tuple(images.shape[1:])}; pass images with those channels first."
        )
    patch, warps = patch.to(images)[None], warps.to(images)
    grid = sources(warps, patch.shape[2:], images.shape[2:])
    # From afar a camera sees the mean of many of its pixels, and not a sample of them.
    if (zoom := float(warps[:, :2, :2].det().sqrt().max())) < math.sqrt(0.5):
        smaller = [math.ceil(zoom * side) for side in patch.shape[2:]]
        patch = F.interpolate(patch, smaller, mode="bilinear", antialias=True)
    patches = patch.expand(len(images), -1, -1, -1)
    seen = F.grid_sample(patches, grid, padding_mode="border", align_corners=False)
    return seen.where((grid.abs().amax(3) <= 1)[:, None], images)


def on_objects(image: Tensor, patch: Tensor, share: float, boxes: Tensor, draws: Tensor) -> Tensor:
    """One image, (1, ...), with a patch on each of the boxes."""
    for warp in placings(patch, share, image.shape[2:], draws, boxes):
        image = pasted(image, patch, warp[None])
    return image


def rounded(
    patched: Tensor, images: Tensor, bounds: tuple[float, float], levels: int | None
) -> Tensor:
    """With the patch's pixels on the grid, as a file would hold them."""
    if not levels:
        return patched
    low, span = bounds[0], bounds[1] - bounds[0]
    whole = ((patched - low) * ((levels - 1) / span)).round() * span / (levels - 1) + low
    return images.where(patched == images, whole)


def applied(
    images: Any, patch: Tensor, share: float, bounds: tuple[float, float], levels: int | None,
    boxes: Sequence[Any] | Callable[[Any], Sequence[Any]] | None, seed: int,
) -> Any:  # fmt: skip
    """For the caller: a batch, a single image, or a list. `boxes` may be a way to find them."""
    if isinstance(images, Tensor) and images.ndim == 3:
        one = boxes if boxes is None or callable(boxes) else [boxes]
        return applied(images[None], patch, share, bounds, levels, one, seed)[0]
    if not all(isinstance(x, Tensor) and x.is_floating_point() and x.ndim == 3 for x in images):
        raise InputError(
            "Pass each image as a floating-point tensor, (channels, height, width), such as "
            "pixels / 255."
        )
    boxes = boxes(images) if callable(boxes) else boxes
    if boxes is not None and len(boxes) != len(images):
        raise InputError(f"There are boxes for {len(boxes)} of {len(images)} images; give each's.")
    generator, results = torch.Generator().manual_seed(seed), []
    for place, image in enumerate(images):
        x = image[None].to(torch.promote_types(image.dtype, torch.float32))
        if boxes is None:
            draws = torch.rand(1, DRAWS, generator=generator, device="cpu")
            patched = pasted(x, patch, placings(patch, share, x.shape[-2:], draws))
        else:
            own = boxes[place]["boxes"] if isinstance(boxes[place], dict) else boxes[place]
            own = torch.as_tensor(own).detach().reshape(-1, 4)
            draws = torch.rand(len(own), DRAWS, generator=generator, device="cpu")
            patched = on_objects(x, patch, share, own, draws)
        results.append(rounded(patched, x, bounds, levels)[0].to(image.dtype))
    return torch.stack(results) if isinstance(images, Tensor) and results else results


def no_detector(images: Any) -> Sequence[Any]:
    raise InputError(
        "This patch goes on objects, and its detector is not at hand; give each image's boxes, "
        "such as a detector's confident ones."
    )
