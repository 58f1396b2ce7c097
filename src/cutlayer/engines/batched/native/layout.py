"""A model as a table of layers, with its weights packed into one row of numbers.

A layer's weights are a matrix with a line for each input and a last one for the bias. Each line
is padded to whole pairs of vectors.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutlayer.models import Weights, twin_count

VECTOR_BYTES = 32

# In a dense layer, `channels` and all that follows are 0.
_FIELDS = """start inputs outputs line has_bias rectified channels height width kernel_height
    kernel_width down across top left pooled_height pooled_width"""
_ROW = np.dtype([(name, np.int64) for name in _FIELDS.split()], align=True)


@dataclass(frozen=True)
class Layer:
    """A dense layer, or a convolution with the 2×2 max-pooling after it."""

    weight: str
    bias: str | None
    shape: tuple[int, ...]  # of the weight
    rectified: bool = False  # a ReLU follows
    image: tuple[int, ...] = ()  # a convolution's input, as (channels, height, width)
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()

    @property
    def pooled(self) -> tuple[int, ...]:
        sides = zip(self.image[1:], self.padding, self.shape[2:], self.stride, strict=True)
        return tuple(((n + 2 * pad - k) // step + 1) // 2 for n, pad, k, step in sides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def products(self) -> int:
        """The multiplications in one row's forward pass."""
        return self.size * math.prod(2 * side for side in self.pooled)


class Layout:
    def __init__(self, layers: Sequence[Layer], dtype: torch.dtype) -> None:
        self.layers, self.dtype, self.size = layers, dtype, 0
        self.table: Any = np.zeros(len(layers), _ROW)
        pair = 2 * VECTOR_BYTES // dtype.itemsize
        for index, layer in enumerate(layers):
            outputs, inputs = layer.shape[0], math.prod(layer.shape[1:])
            line = -(-outputs // pair) * pair
            window = (*layer.image, *layer.shape[2:], *layer.stride, *layer.padding, *layer.pooled)
            own = (self.size, inputs, outputs, line, layer.bias is not None, layer.rectified)
            self.table[index] = (*own, *(window or [0] * (len(_FIELDS.split()) - len(own))))
            self.size += (inputs + 1) * line

    def packed(self, weights: Weights) -> Tensor:
        """From weights with a leading axis. They may be those of only the first layers, or last."""
        copies = twin_count(weights)
        starts = [*self.table["start"], self.size]
        held = [index for index, layer in enumerate(self.layers) if layer.weight in weights]
        packed = torch.zeros(copies, starts[held[-1] + 1] - starts[held[0]], dtype=self.dtype)
        for name, view in self.views(packed, held[0]):
            view.copy_(weights[name])
        return packed

    def views(self, packed: Tensor, first_layer: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Each tensor that `packed` holds, in its usual shape after the leading axis."""
        start = 0
        for layer, row in zip(self.layers[first_layer:], self.table[first_layer:], strict=True):
            if start == packed.shape[1]:
                return
            end = start + int((row["inputs"] + 1) * row["line"])
            matrix = packed[:, start:end].view(len(packed), -1, row["line"])[..., : row["outputs"]]
            if layer.image:
                kernels = torch.unflatten(matrix[:, :-1], 1, (*layer.shape[2:], -1))
                yield layer.weight, kernels.permute(0, 4, 3, 1, 2)
            else:
                yield layer.weight, matrix[:, :-1].mT
            if layer.bias:
                yield layer.bias, matrix[:, -1]
            start = end
