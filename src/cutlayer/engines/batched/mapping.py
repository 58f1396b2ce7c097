"""Any operation that has no stacked form of its own, applied to each copy."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from cutlayer.engines.batched.tape import Tape


def mapped(function: Callable[..., Any], axes: Any) -> Callable[..., Any]:
    """`axes` mirrors (args, kwargs), with 0 where a value is stacked and None where it is shared.

    The first call on several copies, which is the program's trial, settles whether `vmap` is used.
    """
    vectorises: bool | None = None

    def call(arguments: Any) -> Any:
        return function(*arguments[0], **arguments[1])

    def in_turn(arguments: Any, copies: int) -> Any:
        def pick(copy: int) -> Any:
            def own(axis: int | None, value: Any) -> Any:
                return value if axis is None else tree_map_only(Tensor, lambda t: t[copy], value)

            return tree_map(own, axes, arguments)

        return tree_map(_stacked, *(call(pick(copy)) for copy in range(copies)))

    def at_once(arguments: Any) -> Any:
        return torch.vmap(call, (axes,))(tree_map_only(Tensor, Tensor.contiguous, arguments))

    def for_each_copy(tape: Tape, *args: Any, **kwargs: Any) -> Any:
        nonlocal vectorises
        copies = len(tape.visits)
        if copies > 1 and vectorises is None:
            try:
                with warnings.catch_warnings(action="error"):  # it warns where it has no rule
                    result, vectorises = at_once((args, kwargs)), True
                return result
            except (RuntimeError, ValueError, Warning):
                vectorises = False
        if copies > 1 and vectorises:
            return at_once((args, kwargs))
        return in_turn((args, kwargs), copies)

    return for_each_copy


def _stacked(first: Any, *others: Any) -> Any:
    if not isinstance(first, Tensor):
        return first
    return torch.stack([first, *others]) if others else first[None]
