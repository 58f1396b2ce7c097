"""Inputs that are too large to hold, and are read a batch at a time."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

# Fixed, and not a share of the free memory: lazy rows take another trainer, which rounds otherwise.
MOST_BYTES_HELD = 500_000_000


class Reader(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class LazyInputs:
    readers: tuple[Reader, ...]  # their rows, end to end
    digest: bytes  # changes when the rows do

    @classmethod
    def joined(cls, parts: Sequence[Self | NDArray[Any]]) -> Self:
        lazy = [
            cls((part,), hashlib.sha256(part.data).digest())
            if isinstance(part, np.ndarray)
            else part
            for part in parts
        ]
        readers = tuple(reader for part in lazy for reader in part.readers)
        return cls(readers, hashlib.sha256(b"".join(part.digest for part in lazy)).digest())

    def read(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        starts = np.cumsum([0, *map(len, self.readers)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        places = zip(owners.tolist(), (rows - starts[owners]).tolist(), strict=True)
        return np.stack([self.readers[owner][row] for owner, row in places])
