"""Folders named by numbers, under a model that was trained in their order as text.

torchvision's ImageFolder and Keras sort 0, 1, 10, 11, 2, and count from 0 whatever the first
folder is called. Only the model's answers can tell which numbering it has.
"""

from dataclasses import replace
from typing import Any

import torch

from yoao.core.errors import InputError
from yoao.core.network import Network, Normalize
from yoao.data.folders import top_folder
from yoao.data.imageset import ImageSet
from yoao.data.resampling import ThroughLoader
from yoao.data.sampling import stratified

ASKED = 64  # disputed images, which tell the orders apart at little cost
BATCH = 8  # small, since no batch size has been fitted to the model yet
LEAST_ACCURACY = 0.3  # Below it, an untrained model could favour either order by chance.


def in_models_order(data: Any, model: Any, normalize: Normalize | None = None) -> Any:
    """Any other data is returned as it is."""
    if not isinstance(data, ImageSet) or not data.numbered_folders or model is None:
        return data
    other = in_text_order(data).labels
    assert data.labels is not None and other is not None
    disputed = (data.labels != other).nonzero()[:, 0]
    if not len(disputed):
        return data
    rows = disputed[stratified(other[disputed].numpy(), min(ASKED, len(disputed)))]
    try:
        logits = answers(data, rows, Network(model, normalize, torch.device("cpu")))
    except InputError:  # The run itself says what is wrong with the model or the images.
        return data
    by_number, by_text = (int((logits.argmax(1) == y[rows]).sum()) for y in (data.labels, other))
    clear = by_text >= max(LEAST_ACCURACY * len(rows), 2 * by_number + 3)
    fits = logits.shape[1] == len(data.numbered_folders)
    return data.mapped(in_text_order) if clear and fits else data


def in_text_order(data: ImageSet) -> ImageSet:
    if not (folders := data.numbered_folders):
        return data
    places = {name: place for place, name in enumerate(folders)}
    said = f"classes in the model's order: {', '.join(folders[:5])}{'...' * (len(folders) > 5)}"
    return replace(
        data,
        labels=torch.tensor([places[top_folder(name)] for name in data.ids]),
        class_names=folders,
        numbered_folders=(),
        choices=(*data.choices, said),
    )


def answers(data: ImageSet, rows: torch.Tensor, network: Network) -> torch.Tensor:
    if data.loader:
        network.resize = ThroughLoader(data.loader, data.bounds)
    with network.borrowed(seed=0):
        batches = (data.read(part.tolist()) for part in rows.split(1 if data.own_sizes else BATCH))
        return torch.cat(
            [network(batch.inputs.nan_to_num(0).to(network.device)) for batch in batches]
        ).cpu()
