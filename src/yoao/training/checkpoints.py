"""What a trainer stores: its whole state, and its best weights for the model's own library."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from yoao.models.pretrained import Pretrained
from yoao.models.transformers_hub import settings_files
from yoao.models.weights import with_weights
from yoao.store.files import write_whole
from yoao.store.tensors import read_tensors, write_tensors
from yoao.training.trainer import Record, Trainer


def save_weights(trainer: Trainer, path: Path, class_names: Sequence[str] = ()) -> None:
    """Under the network's own names. A Hugging Face model's settings go into the same folder."""
    prefix = "network." if isinstance(trainer.network, Pretrained) else ""
    dtype = next(value.dtype for value in trainer.best.values() if value.is_floating_point())
    for name, text in settings_files(trainer.subject, dtype, class_names).items():
        write_whole(path.with_name(name), text.encode())
    best = {name.removeprefix(prefix): value for name, value in trainer.best.items()}
    write_tensors(path, best, format="pt")  # transformers 4 asks for that note.


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    """Only the last weights keep their names, so that they are what --weights finds."""
    tensors = {f"last.{name}": value for name, value in trainer.weights().items()}
    tensors |= {f"best/{place}": value for place, value in enumerate(trainer.best.values())}
    for optimizer, _ in trainer.loop.optimizers:
        for place, state in optimizer.state_dict()["state"].items():
            prefix = f"{type(optimizer).__name__}/{place}"
            tensors |= {f"{prefix}/{name}": value for name, value in state.items()}
    write_tensors(
        path, tensors, record=json.dumps(asdict(trainer.record)), step=str(trainer.loop.done)
    )


def restore_checkpoint(trainer: Trainer, path: Path) -> None:
    tensors, notes = read_tensors(path)
    # Of a user's own detector, yoao 0.3 stored only the part called `network`.
    part = "" if all(f"last.{name}" in tensors for name in trainer.best) else "network."
    names = [name for name in trainer.best if name.startswith(part)]
    last = {name: tensors[f"last.{name.removeprefix(part)}"] for name in names}
    trainer.widen()
    with_weights(trainer.network, last)
    trainer.best |= {name: tensors[f"best/{place}"] for place, name in enumerate(names)}
    trainer.record, loop = Record(**json.loads(notes["record"])), trainer.loop
    for optimizer, _ in loop.optimizers:
        state = optimizer.state_dict()
        for key, value in tensors.items():
            if key.startswith(f"{type(optimizer).__name__}/"):
                _, place, name = key.split("/")
                weight = optimizer.param_groups[0]["params"][int(place)]
                # A fused optimiser needs its state in the weight's own memory order.
                like = value if not value.ndim else weight.detach().clone().copy_(value)
                state["state"].setdefault(int(place), {})[name] = like
        optimizer.load_state_dict(state)
    loop.done = int(notes["step"])
    loop.schedule = replace(loop.schedule, learning_rate=trainer.record.learning_rate)
