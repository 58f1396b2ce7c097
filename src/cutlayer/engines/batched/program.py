"""A part in the form that trains a stack of copies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cutlayer.engines.backward import as_inputs, gradients_of
from cutlayer.engines.batched.tape import Tape

Slopes = Sequence[Tensor | None]
Backward = Callable[[Slopes], Slopes]


class NotStackableError(Exception):
    """Its message completes "the batched engine cannot run this model, as ..."."""


@dataclass(frozen=True)
class Program:
    run: Callable[..., tuple[Any, ...]]  # (weights, tape, *inputs), all stacked
    trainable: tuple[str, ...]
    fusable: frozenset[str]  # the weights that can learn from the tape

    def forward(
        self, tape: Tape, inputs: Sequence[Any], awaiting: Sequence[bool] = ()
    ) -> tuple[Sequence[Any], Backward]:
        """The outputs, and the function that takes their slopes and updates the weights.

        That returns the slopes of the input tensors that are `awaiting` one.
        """
        weights, skipped = tape.learner.weights, self.fusable if tape.fuses else ()
        own = {n: weights[n].detach().requires_grad_() for n in self.trainable if n not in skipped}
        inputs, received = as_inputs(inputs, awaiting) if any(awaiting) else (inputs, [])
        fused = tape.fused = []
        outputs = self.run(weights | own, tape, *inputs)

        def backward(slopes: Slopes) -> Slopes:
            wanted = [*received, *own.values(), *(y for *_, y in fused)]
            found = iter(gradients_of(outputs, slopes, wanted))
            returned = [next(found) for _ in received]
            tape.learn({n: g for n, g in zip(own, found, strict=False) if g is not None})
            for (weight, bias, x, _), slope in zip(fused, found, strict=True):
                if slope is not None:
                    tape.learn_linear(weight, bias, x, slope)
            return returned

        return outputs, backward
