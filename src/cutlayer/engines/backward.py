"""Differentiation that stops at the cut."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from cutlayer.models import tensors_in


def awaiting_gradient(activations: Any) -> list[bool]:
    """For each tensor that crosses the cut, whether the front needs its gradient."""
    return [tensor.requires_grad for tensor in tensors_in(activations)]


def as_inputs(received: Any, awaiting: Sequence[bool]) -> tuple[Any, list[Tensor]]:
    """What the server half is given, and the tensors in it to differentiate by."""
    values, structure = tree_flatten(received)
    positions = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
    leaves = []
    for index, awaits in zip(positions, awaiting, strict=True):
        if awaits:
            leaves.append(values[index].requires_grad_())
            values[index] = leaves[-1].clone()  # the server's first layer may work in place
    return tree_unflatten(values, structure), leaves


def gradients_of(
    outputs: Any, slopes: Sequence[Tensor | None], inputs: Sequence[Tensor], again: bool = False
) -> Sequence[Tensor | None]:
    """Backpropagate one slope for each output that needs one. None stands for no gradient."""
    roots = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    live = [(root, slope) for root, slope in zip(roots, slopes, strict=True) if slope is not None]
    if not live or not inputs:
        return [None] * len(inputs)
    sources, given = zip(*live, strict=True)
    return torch.autograd.grad(sources, inputs, given, retain_graph=again, allow_unused=True)
