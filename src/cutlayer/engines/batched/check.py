"""A program is trusted only after it has reproduced the graph it came from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cutlayer.engines.backward import awaiting_gradient
from cutlayer.engines.batched.compiler import compile_part
from cutlayer.engines.batched.program import NotStackableError, Program
from cutlayer.engines.batched.tape import Tape
from cutlayer.engines.link import copied
from cutlayer.engines.noise import StepNoise
from cutlayer.engines.optimizer import Learner, Optimizer
from cutlayer.errors import describe
from cutlayer.models import Part, Weights, tensors_in
from cutlayer.models.tracing import nearly_equal
from cutlayer.plan import Visit

_TRIAL = Visit("", ("trial",), [], [])


def run_alone(part: Part, weights: Weights, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The part's outputs as the eager engine has them. Its buffers change."""
    trainable = {name: weights[name].detach().requires_grad_() for name in part.trainable}
    return part(
        weights | trainable, StepNoise(_TRIAL, 0), *tree_map_only(Tensor, torch.clone, inputs)
    )


def checked_program(part: Part, weights: Weights, inputs: Sequence[Any]) -> Program:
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
    program: Program, part: Part, weights: Weights, inputs: Sequence[Any], copies: int
) -> bool:
    def stacked(tensor: Tensor) -> Tensor:
        factors = [1 + copy / 4 if tensor.is_floating_point() else True for copy in range(copies)]
        return torch.stack([tensor.detach() * factor for factor in factors])

    def one(values: Any, copy: int) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor[copy], values)

    stack, stacked_inputs = tree_map_only(Tensor, stacked, (part.select(weights), inputs))
    alone = [copied(one((stack, stacked_inputs), copy)) for copy in range(copies)]
    tape = Tape([_TRIAL] * copies, 0, Learner(stack, {}), Optimizer("sgd"), lr=0.0)
    outputs, backward = program.forward(tape, stacked_inputs, awaiting_gradient(inputs))
    found = copied((outputs, [stack[name] for name in part.buffers]))
    roots = zip(
        tensors_in(outputs), tensors_in(run_alone(part, copied(weights), inputs)), strict=True
    )
    backward([torch.ones_like(ours) for ours, theirs in roots if theirs.requires_grad])
    for copy, (own, own_inputs) in enumerate(alone):
        expected = run_alone(part, own, own_inputs), [own[name] for name in part.buffers]
        pairs = zip(tensors_in(one(found, copy)), tensors_in(expected), strict=True)
        # A wrong rewrite is far off, while batch norm on three rows magnifies rounding.
        if not all(nearly_equal(ours, theirs, digits=0.3) for ours, theirs in pairs):
            return False
    return True
