"""The answers that a queried model has given for a chunk that is not yet finished."""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from yoao.core.ledger import Entry
from yoao.data.outputs import PIECES
from yoao.store.run_folder import RunFolder

FORMAT_VERSION = 1
FASTEST = 1  # zlib's level. A label's row of zeros shrinks to a few bytes even so.


class AnswerJournal:
    """It lies among the folder's pieces, and goes with them when the run is finished."""

    def __init__(self, folder: RunFolder, start: int) -> None:
        self.folder, self.name = folder, f"{PIECES}/{start}.answers{FORMAT_VERSION}.sqlite"
        self._database: sqlite3.Connection | None = None

    def entries(self) -> Iterator[Entry]:
        # Until this run has begun, whatever lies there is another's.
        if not (self.folder.resumed and (self.folder.path / self.name).exists()):
            return
        try:
            rows = self._opened().execute("SELECT * FROM answers ORDER BY rowid").fetchall()
            found = [(key, zlib.decompress(answer)) for key, answer in rows]
        except (sqlite3.DatabaseError, zlib.error):  # After a power cut, the model is asked again.
            self.discard()
            return
        yield from ((key, torch.tensor(np.frombuffer(answer, "<f8"))) for key, answer in found)

    def add(self, entries: Sequence[Entry]) -> None:
        rows = [
            (key, zlib.compress(answer.cpu().numpy().astype("<f8").tobytes(), FASTEST))
            for key, answer in entries
        ]
        with self._opened() as database:
            database.executemany("INSERT INTO answers VALUES (?, ?)", rows)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def discard(self) -> None:
        self.close()
        (self.folder.path / self.name).unlink(missing_ok=True)

    def _opened(self) -> sqlite3.Connection:
        if not self._database:
            self.folder.begin()
            (path := self.folder.path / self.name).parent.mkdir(exist_ok=True)
            self._database = sqlite3.connect(path)
            # It has to outlast this process, and waiting for the disk would slow every query.
            self._database.executescript(
                "PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS answers (key, answer)"
            )
        return self._database
