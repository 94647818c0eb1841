"""A trainer's whole state in one safetensors file."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from yoao.store.tensors import read_tensors, write_tensors
from yoao.training.trainer import Record, Trainer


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
    trainer.network.load_state_dict({name: tensors[f"last.{name}"] for name in trainer.best})
    trainer.best = {name: tensors[f"best/{place}"] for place, name in enumerate(trainer.best)}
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
