"""The one way between a client and the server, where bytes are counted."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from cutlayer.models import tensors_in

Message = TypeVar("Message")


@dataclass
class Tally:
    """What some training cost and scored. With twins, it is the first twin's."""

    bytes_up: int = 0
    bytes_down: int = 0
    loss_sum: Tensor | float = 0.0
    rows: int = 0

    @property
    def mean_loss(self) -> float:
        return float(self.loss_sum) / self.rows

    def add_losses(self, losses: Tensor) -> None:
        self.loss_sum = self.loss_sum + losses.detach().sum().double()
        self.rows += losses.numel()

    def add(self, other: "Tally") -> None:
        self.bytes_up += other.bytes_up
        self.bytes_down += other.bytes_down
        self.loss_sum = self.loss_sum + other.loss_sum
        self.rows += other.rows


def size_of(message: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(message))


class Link:
    """Delivers copies, which share no memory and no autograd history with what was sent."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally

    def up(self, message: Message) -> Message:
        self.tally.bytes_up += size_of(message)
        return copied(message)

    def down(self, message: Message) -> Message:
        self.tally.bytes_down += size_of(message)
        return copied(message)


def copied(message: Message) -> Message:
    copy: Message = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), message)
    return copy
