"""Layers that run many copies at once, each with weights of its own.

A value is *stacked*, as (copy, row, channel, ...), or *folded*, as (row, copy × channel, ...).
Folded, the copies of a convolution are the groups of one convolution.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cutlayer.models import Noise


@dataclass
class Tape:
    """One forward pass: its copies' noise, and what the linear layers leave for their update."""

    noises: Sequence[Noise]  # one for each copy
    fuses: bool = False
    fused: list[tuple[Tensor, Tensor | None, Tensor, Tensor]] = field(default_factory=list)


def fold(tape: Tape, x: Tensor) -> Tensor:
    channels_last = x.movedim(2, -1).movedim(0, -2).contiguous()
    return channels_last.flatten(-2).movedim(-1, 1)


def unfold(tape: Tape, x: Tensor) -> Tensor:
    return torch.unflatten(x, 1, (len(tape.noises), -1)).transpose(0, 1)


def repeat(tape: Tape, x: Tensor) -> Tensor:
    return x.expand(len(tape.noises), *x.shape)


def mask(tape: Tape, x: Tensor, path: str, drop: float, axes: int) -> Tensor:
    one = x[0]
    return torch.stack([noise.mask(one, path, drop, axes) for noise in tape.noises])


def linear(tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None, fusable: bool) -> Tensor:
    rows = x if x.ndim == 3 else x.reshape(len(x), -1, x.shape[-1])
    y = rows.bmm(weight.mT) if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)
    if fusable and tape.fuses:
        tape.fused.append((weight, bias, rows.detach(), y.requires_grad_()))
    return y if x.ndim == 3 else y.view(*x.shape[:-1], -1)


def descend_linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, slope: Tensor, lr: float, decay: float
) -> None:
    """Plain SGD inside the product that gives the gradient, which is then never stored."""
    weight.baddbmm_(slope.mT, x, beta=1 - lr * decay, alpha=-lr)
    if bias is not None:
        (bias.mul_(1 - lr * decay) if decay else bias).sub_(slope.sum(dim=1), alpha=lr)


def convolution(
    tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any, groups: int
) -> Tensor:
    convolve: Any = (torch.conv1d, torch.conv2d, torch.conv3d)[x.ndim - 3]
    y: Tensor = convolve(x, weight.flatten(0, 1), _joined(bias), *geometry, groups * len(weight))
    return y


def batch_norm(tape: Tape, x: Tensor, tensors: Sequence[Tensor | None], *options: Any) -> Tensor:
    """`tensors` are the scale, the shift, and the running mean and variance."""
    training, momentum, epsilon = options
    scale, shift, mean, variance = map(_joined, tensors)
    cudnn = torch.backends.cudnn.enabled
    return torch.batch_norm(x, scale, shift, mean, variance, training, momentum, epsilon, cudnn)


def _joined(per_channel: Tensor | None) -> Tensor | None:
    return None if per_channel is None else per_channel.flatten()


def flatten(tape: Tape, x: Tensor, start: int, end: int) -> Tensor:
    return x.flatten(start + (start >= 0), end + (end >= 0))


def reshape(tape: Tape, x: Tensor, *shape: Any) -> Tensor:
    return x.reshape(len(x), *(shape if isinstance(shape[0], int) else shape[0]))
