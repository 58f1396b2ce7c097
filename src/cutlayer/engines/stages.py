"""What can be done to a tensor on its way. Each line of its first axis is treated apart."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

_NARROW = {"fp16": (torch.float16, 1), "int8": (torch.int8, 127)}
_SCALE_BYTES = 4


def clipped(tensor: Tensor, most: float) -> Tensor:
    """Each line, shortened to this norm if it is longer. It can be differentiated."""
    lines = _lines(tensor)
    lengths: Tensor = torch.linalg.vector_norm(lines, dim=1, keepdim=True)
    return (lines * (most / lengths.clamp(min=most))).view(tensor.shape)


class Packed(NamedTuple):
    """In fewer bits, with a scale for each line, so that small gradients do not round to zero."""

    values: Tensor
    scales: Tensor

    @classmethod
    def of(cls, tensor: Tensor, precision: str) -> Self:
        (dtype, top), lines = _NARROW[precision], _lines(tensor)
        largest = lines.abs().amax(dim=1, keepdim=True).float()
        scales = (largest / top).clamp(min=torch.finfo(torch.float32).tiny)
        values = lines / scales
        return cls((values if dtype.is_floating_point else values.round()).to(dtype), scales)

    def unpacked(self, like: Tensor) -> Tensor:
        return (self.values.to(like.dtype) * self.scales.to(like.dtype)).view(like.shape)


def packed_bytes(tensor: Tensor, precision: str) -> int:
    return tensor.numel() * _NARROW[precision][0].itemsize + len(_lines(tensor)) * _SCALE_BYTES


def _lines(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
