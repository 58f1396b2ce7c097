"""A compiled program is trusted only after it has reproduced the graph it came from."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cutlayer.engines.batched.compiler import NotStackableError, Program, compile_part
from cutlayer.engines.batched.layers import Tape
from cutlayer.engines.link import copied
from cutlayer.engines.noise import StepNoise
from cutlayer.errors import describe
from cutlayer.models import Part, Weights, tensors_in
from cutlayer.models.tracing import nearly_equal
from cutlayer.plan import Visit

TRIAL_NOISE = StepNoise(Visit("", ("trial",), [], []), 0)


def checked_program(part: Part, weights: Weights, inputs: tuple[Any, ...]) -> Program:
    try:
        program = compile_part(part)
        agrees = all(_agrees(program, part, weights, inputs, copies) for copies in (1, 2))
    except NotStackableError:
        raise
    except Exception as error:
        raise NotStackableError(f"stacking its copies gave {describe(error):.200}") from error
    if not agrees:
        raise NotStackableError("stacking its copies changed their results")
    return program


def _agrees(
    program: Program, part: Part, weights: Weights, inputs: tuple[Any, ...], copies: int
) -> bool:
    def scaled(tensor: Tensor, copy: int) -> Tensor:
        return tensor * (1 + copy / 4) if tensor.is_floating_point() else tensor

    def stacked(tensor: Tensor) -> Tensor:
        return torch.stack([scaled(tensor.detach(), copy) for copy in range(copies)])

    stack, stacked_inputs = tree_map_only(Tensor, stacked, (part.select(weights), inputs))
    alone = [
        copied(tree_map_only(Tensor, lambda t: t[copy], (stack, stacked_inputs)))  # noqa: B023
        for copy in range(copies)
    ]
    for name in part.trainable:
        stack[name].requires_grad_()
    outputs = program.run(stack, Tape([TRIAL_NOISE] * copies), *stacked_inputs)
    if roots := [tensor.sum() for tensor in tensors_in(outputs) if tensor.requires_grad]:
        torch.autograd.backward(roots)
    found = tensors_in((outputs, [stack[name] for name in part.buffers]))
    for copy, (own, own_inputs) in enumerate(alone):
        expected = tensors_in((part(own, TRIAL_NOISE, *own_inputs), [own[n] for n in part.buffers]))
        pairs = zip(found, expected, strict=True)
        # A wrong rewrite is far off, while batch norm on three rows magnifies rounding.
        if not all(nearly_equal(ours[copy], theirs, digits=0.3) for ours, theirs in pairs):
            return False
    return True
