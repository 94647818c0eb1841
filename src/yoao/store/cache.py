"""The gradient cache (the paper's section 5.3): one SQLite file of passes at clean inputs."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.errors import InputError, brief
from yoao.core.oracle import Oracle
from yoao.core.task import Task
from yoao.core.threat import Threat
from yoao.store.answers import scores_of
from yoao.store.identity import fingerprint, fixed_input, layers_digest, task_digest
from yoao.store.source import source_around
from yoao.store.tensors import raw

FORMAT_VERSION = 1
# What reading costs, for the choice between storing and recomputing.
SECONDS_PER_ENTRY, SECONDS_PER_BYTE = 3e-5, 1e-9
INPUTS_KEPT = 4  # that the model is asked about at each start, to tell that it is the same
# Layers from these do nothing that their weights and their `repr` do not show.
PLAIN_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "yoao"}


def open_cache(
    folder: Path, most_bytes: float, oracle: Oracle, head: Threat, task: Task | None = None
) -> "GradientCache | None":
    """The cache for the oracle's model, unless its passes do not repeat. `head` has real inputs."""
    classifier, model, x = oracle.network, oracle.network.model, head.x
    if not isinstance(model, nn.Module):
        raise InputError(
            "The cache cannot tell when a function's weights change; pass a torch.nn.Module."
        )
    noise, row = fixed_input(x.shape[1], head.bounds).to(x), x.new_zeros(1).long()
    source, answer = source_around(model, lambda: oracle.outputs(noise, row).tolist())
    if classifier.randomised or oracle.source.substitute:
        return None
    half = bool(oracle.source.view and oracle.source.view.half)
    key = fingerprint(model, answer, classifier.normalize, oracle.shape, x.dtype, half)
    key += task_digest(task).encode() if task and not task.classifies else b""
    cache = GradientCache(folder, most_bytes, key)
    libraries = {type(module).__module__.partition(".")[0] for module in source.modules}
    if source.parts or libraries - PLAIN_LIBRARIES:
        cache.model += source.digest().encode() + layers_digest(model, source)
        inputs = cache.first_inputs(x[:INPUTS_KEPT].nan_to_num(0, 0, 0)).view(-1, *oracle.shape)
        first, second = (bytes(raw(scores_of(classifier, inputs))) for _ in range(2))
        if first != second:  # It has a generator of its own, or a memory.
            return None
        cache.model = hashlib.sha256(cache.model + first).digest()
    return cache


class GradientCache:
    """Maps a model, an input and a question about it to a row of numbers."""

    def __init__(self, folder: Path, most_bytes: float, model: bytes) -> None:
        self.path, self.most_bytes, self.model = folder / "gradients.sqlite", most_bytes, model
        self.started = time.time()
        with self._opened() as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                raise InputError(f"{self.path} was written by a newer yoao; upgrade to use it.")
            database.executescript(f"""
                PRAGMA auto_vacuum = FULL;
                PRAGMA user_version = {FORMAT_VERSION};
                CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, used REAL, size INTEGER);
                CREATE TABLE IF NOT EXISTS contents (
                    key BLOB PRIMARY KEY REFERENCES entries ON DELETE CASCADE, numbers BLOB
                );
            """)
            self._make_room(database, 0)

    def fetch(
        self, question: str, x: Tensor, classes: Tensor, compute: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """A row for each input. `compute` is given the indices of those that are not stored."""
        keys = self._keys(question, x, classes)
        rows: list[Any] = [found and as_row(found, x.dtype) for found in self._read(keys)]
        if missing := [index for index, row in enumerate(rows) if row is None]:
            start = time.perf_counter()
            computed = compute(torch.tensor(missing, device=x.device)).cpu()
            reading = len(missing) * SECONDS_PER_ENTRY + computed.nbytes * SECONDS_PER_BYTE
            if time.perf_counter() - start > reading:
                self._store([keys[index] for index in missing], computed)
            for index, row in zip(missing, computed, strict=True):
                rows[index] = row
        return torch.stack(rows).to(x.device)

    def first_inputs(self, x: Tensor) -> Tensor:
        """The inputs that this model first came with, so that later runs can ask it the same."""
        key = hashlib.sha256(self.model + b"first inputs").digest()
        if (found := self._read([key])[0]) is None:
            self._store([key], x.cpu().view(1, -1))
            found = self._read([key])[0]  # Another run may have been quicker.
        return x if found is None else as_row(found, x.dtype).to(x.device)

    def _read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._opened() as database:
            query = "SELECT numbers FROM contents WHERE key = ?"
            stored = [database.execute(query, (key,)).fetchone() for key in keys]
            update = "UPDATE entries SET used = ? WHERE key = ?"
            database.executemany(update, [(time.time(), key) for key in keys])
        return [found and found[0] for found in stored]

    def _keys(self, question: str, x: Tensor, classes: Tensor) -> list[bytes]:
        return [
            hashlib.sha256(self.model + f"{question}{asked}".encode() + raw(row)).digest()
            for row, asked in zip(x.cpu(), classes.tolist(), strict=True)
        ]

    def _store(self, keys: Sequence[bytes], rows: Tensor) -> None:
        size = rows[0].nbytes + 200  # with its keys and indices
        with self._opened() as database:
            fitting = max(int(self._make_room(database, size * len(keys)) // size), 0)
            for key, row in zip(keys[:fitting], rows, strict=False):
                entry = key, time.time(), size
                database.execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", entry)
                database.execute("INSERT OR IGNORE INTO contents VALUES (?, ?)", (key, raw(row)))

    def _make_room(self, database: sqlite3.Connection, wanted: int) -> float:
        """Drops the least recently used entries, and returns the free bytes.

        Entries of this run stay. Otherwise a data set larger than the cache would push out each
        entry just before the next run needs it.
        """
        free = self.most_bytes - database.execute("SELECT total(size) FROM entries").fetchone()[0]
        if free < wanted:
            query = "SELECT key, size FROM entries WHERE used < ? ORDER BY used"
            for key, size in database.execute(query, (self.started,)).fetchall():
                database.execute("DELETE FROM entries WHERE key = ?", (key,))
                if (free := free + size) >= wanted:
                    break
        return free

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute("PRAGMA foreign_keys = ON")
                yield database
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"The cache {self.path} cannot be used ({brief(error)}); "
                "delete it, or name another folder."
            ) from error


def as_row(numbers: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(numbers), dtype=dtype)
