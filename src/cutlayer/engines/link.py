"""The one way between a client and the server, where bytes are counted, packed and noised."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from cutlayer.draws import Key
from cutlayer.engines.stages import Packed, clipped, noised, packed_bytes
from cutlayer.engines.tally import Tally
from cutlayer.experiment import LinkSettings
from cutlayer.models import tensors_in

Message = TypeVar("Message")
Kind = Literal["activations", "labels", "outputs", "tail gradients", "cut gradients", "update"]
Listener = Callable[[Kind, Any], None]
"""Is told what arrives, and nothing else."""

_UPWARDS = ("activations", "labels", "tail gradients")


@dataclass(frozen=True)
class Link:
    """Delivers copies, which share no memory and no autograd history with what was sent."""

    tally: Tally
    settings: LinkSettings = field(default_factory=LinkSettings)
    listener: Listener | None = None

    def up(self, message: Message) -> Message:
        self.tally.bytes_up += size_of(message)
        return copied(message)

    def down(self, message: Message) -> Message:
        self.tally.bytes_down += size_of(message)
        return copied(message)

    def clip_activations(self, activations: Message) -> Message:
        """Apart from sending them, since the client backpropagates through it."""
        most = self.settings.activation_clip
        return _each_value(activations, lambda t: clipped(t, most)) if most else activations

    def send_activations(self, message: Message, key: Key) -> Message:
        """Once they are clipped."""
        deviation = self.settings.activation_noise * self.settings.activation_clip
        keys = ((*key, index) for index in itertools.count())
        if deviation:
            message = _each_value(message, lambda t: noised(t, deviation, next(keys)))
        return self.send("activations", message)

    def send_loss_gradients(self, kind: Kind, gradients: Message, key: Key) -> Message:
        """Those that leave the party with the labels. The clip is for one row's own loss."""
        keys = ((*key, index) for index in itertools.count())

        def defended(gradient: Tensor) -> Tensor:
            most = self.settings.gradient_clip / len(gradient)
            return noised(clipped(gradient, most), most * self.settings.gradient_noise, next(keys))

        clips = self.settings.gradient_clip
        return self.send(kind, _each_value(gradients, defended) if clips else gradients)

    def send(self, kind: Kind, message: Message) -> Message:
        """Across the cut."""
        carry, precision = self.up if kind in _UPWARDS else self.down, self.settings.precision

        def carried(tensor: Tensor) -> Tensor:
            if precision == "full" or kind == "labels" or not _holds_values(tensor):
                return carry(tensor)
            return carry(Packed.of(tensor.detach(), precision)).unpacked(tensor)

        arrived: Message = tree_map_only(Tensor, carried, message)
        if self.listener:
            self.listener(kind, copied(arrived))
        return arrived


def _holds_values(tensor: Tensor) -> bool:
    """Unlike indices, and masks that stand for minus infinity."""
    return tensor.is_floating_point() and tensor.numel() > 0 and bool(tensor.min() > -1e30)


def _each_value(message: Message, change: Callable[[Tensor], Tensor]) -> Message:
    changed: Message = tree_map_only(
        Tensor, lambda t: change(t) if _holds_values(t) else t, message
    )
    return changed


def size_of(message: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(message))


def size_across_the_cut(message: object, precision: str) -> int:
    return sum(
        packed_bytes(tensor, precision)
        if precision != "full" and _holds_values(tensor)
        else tensor.nbytes
        for tensor in tensors_in(message)
    )


def copied(message: Message) -> Message:
    copy: Message = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), message)
    return copy
