"""The common layers with their derivatives written out, for models that are a plain chain.

A stage gives its output and a function from that output's slope to its input's, which also
updates its weights. `first` marks the stage whose input needs no slope.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutlayer.engines.batched import layers
from cutlayer.engines.batched.tape import Tape

Forward = tuple[Tensor, Callable[[Tensor], Tensor]]
Stage = Callable[[Tape, Tensor, bool], Forward]
_aten = torch.ops.aten


@dataclass(frozen=True)
class Linear:
    weight: str
    bias: str | None

    def __call__(self, tape: Tape, x: Tensor, first: bool) -> Forward:
        weights = tape.learner.weights
        weight = weights[self.weight]

        def backward(slope: Tensor) -> Tensor:
            before = slope if first else weight.mT.bmm(slope.mT).mT
            tape.learn_linear(self.weight, self.bias, x, slope)
            return before

        return layers.product(x, weight, weights[self.bias] if self.bias else None), backward


@dataclass(frozen=True)
class Convolution:
    weight: str
    bias: str | None
    geometry: tuple[Sequence[int], ...]  # stride, padding and dilation
    groups: int

    def __call__(self, tape: Tape, x: Tensor, first: bool) -> Forward:
        weights = tape.learner.weights
        stack, groups = weights[self.weight], self.groups * len(tape.visits)
        # Said outright, since an input with one channel does not show its layout.
        weight = stack.flatten(0, 1).to(memory_format=torch.channels_last)
        bias = weights[self.bias].flatten() if self.bias else None

        def backward(slope: Tensor) -> Tensor:
            wanted = not first, True, bias is not None
            before, of_weight, of_bias = _aten.convolution_backward.default(
                slope, x, weight, [len(weight)], *self.geometry, False, (0, 0), groups, wanted
            )
            gradients = {self.weight: of_weight.unflatten(0, stack.shape[:2])}
            if self.bias:
                gradients[self.bias] = of_bias.view(stack.shape[:2])
            tape.learn(gradients)
            return slope if first else before

        stride, padding, dilation = self.geometry
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups), backward


@dataclass(frozen=True)
class MaxPool:
    geometry: tuple[Any, ...]  # kernel, stride, padding, dilation and ceil_mode

    def __call__(self, tape: Tape, x: Tensor, first: bool) -> Forward:
        y, places = _aten.max_pool2d_with_indices.default(x, *self.geometry)
        spread = _aten.max_pool2d_with_indices_backward.default
        return y, lambda slope: spread(slope, x, *self.geometry, places)


@dataclass(frozen=True)
class Dropout:
    path: str
    drop: float
    axes: int

    def __call__(self, tape: Tape, x: Tensor, first: bool) -> Forward:
        mask = tape.mask(x, self.path, self.drop, self.axes)
        return x * mask, lambda slope: slope * mask


@dataclass(frozen=True)
class Reshape:
    shape: tuple[int, ...]  # of one row

    def __call__(self, tape: Tape, x: Tensor, first: bool) -> Forward:
        shape = x.shape
        return x.reshape(*shape[:2], *self.shape), lambda slope: slope.reshape(shape)


def relu(tape: Tape, x: Tensor, first: bool) -> Forward:
    y = x.relu()
    return y, lambda slope: _aten.threshold_backward.default(slope, y, 0)


def fold(tape: Tape, x: Tensor, first: bool) -> Forward:
    return layers.fold(tape, x), lambda slope: layers.unfold(tape, slope)


def unfold(tape: Tape, x: Tensor, first: bool) -> Forward:
    return layers.unfold(tape, x), lambda slope: layers.fold(tape, slope)
