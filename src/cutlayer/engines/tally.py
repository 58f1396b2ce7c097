"""The bytes and the losses of some training."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

_MOST_UNSUMMED = 256


@dataclass
class Tally:
    """What some training cost and scored. With twins, it is the first twin's."""

    bytes_up: int = 0
    bytes_down: int = 0
    _losses: list[Tensor] = field(default_factory=list)
    _rows: int = 0

    @property
    def mean_loss(self) -> float:
        return float(self._total()) / self._rows

    def add_losses(self, losses: Tensor, rows: int | None = None) -> None:
        """One for each row, or sums over so many `rows`.

        They are added up in bulk, since at every step that would cost as much as a small layer.
        """
        self._losses.append(losses.flatten())
        self._rows += rows or losses.numel()
        if len(self._losses) == _MOST_UNSUMMED:
            self._losses = [self._total()]

    def add(self, other: "Tally") -> None:
        self.bytes_up += other.bytes_up
        self.bytes_down += other.bytes_down
        self._losses.append(other._total())
        self._rows += other._rows

    def _total(self) -> Tensor:
        return torch.cat(self._losses).sum(0, keepdim=True, dtype=torch.float64)
