"""The one way between a client and the server, where bytes are counted, packed and noised."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cutlayer import draws
from cutlayer.draws import Key
from cutlayer.engines.stages import Packed, clipped, packed_bytes
from cutlayer.engines.tally import Tally
from cutlayer.experiment import LinkSettings
from cutlayer.models import Weights, tensors_in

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
    normal: Callable[[Key, Tensor], Tensor] = draws.normal  # where its noise comes from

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

    def noised_activations(self, message: Message, key: Key) -> Message:
        """Once they are clipped."""
        deviation = self.settings.activation_noise * self.settings.activation_clip
        keys = ((*key, index) for index in itertools.count())
        if not deviation:
            return message
        return _each_value(message, lambda t: self._noised(t, deviation, next(keys)))

    def defended_gradients(self, gradients: Message, key: Key) -> Message:
        """Those that leave the party with the labels. The clip is for one row's own loss."""
        keys = ((*key, index) for index in itertools.count())

        def defended(gradient: Tensor) -> Tensor:
            most = self.settings.gradient_clip / len(gradient)
            deviation = most * self.settings.gradient_noise
            return self._noised(clipped(gradient, most), deviation, next(keys))

        return _each_value(gradients, defended) if self.settings.gradient_clip else gradients

    def defended_update(self, after: Weights, before: Weights, key: Key) -> Weights:
        """These tensors' change, clipped as one vector. Twins get the same noise."""
        most = self.settings.update_clip
        if not (most and after):
            return after
        changes = {name: after[name] - before[name] for name in after}
        squares = sum(t.reshape(len(t), -1).square().sum(dim=1) for t in changes.values())
        factors = most / torch.as_tensor(squares).sqrt().clamp(min=most)
        for name, change in changes.items():
            change.mul_(factors.view(-1, *[1] * (change.ndim - 1))).add_(before[name])
            if noise := self.settings.update_noise:
                change.add_(self.normal((*key, "update", name), change[0]), alpha=noise * most)
        return changes

    def packs(self, kind: Kind, tensor: Tensor) -> bool:
        return self.settings.precision != "full" and kind != "labels" and _holds_values(tensor)

    def send(self, kind: Kind, message: Message) -> Message:
        """Across the cut."""
        carry, precision = self.up if kind in _UPWARDS else self.down, self.settings.precision

        def carried(tensor: Tensor) -> Tensor:
            if not self.packs(kind, tensor):
                return carry(tensor)
            return carry(Packed.of(tensor.detach(), precision)).unpacked(tensor)

        arrived: Message = tree_map_only(Tensor, carried, message)
        if self.listener:
            self.listener(kind, copied(arrived))
        return arrived

    def _noised(self, tensor: Tensor, deviation: float, key: Key) -> Tensor:
        return tensor.add(self.normal(key, tensor), alpha=deviation) if deviation else tensor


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
