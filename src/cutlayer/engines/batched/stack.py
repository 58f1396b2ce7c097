"""One forward and backward pass over a stack of copies."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cutlayer.engines.backward import gradients_of
from cutlayer.engines.batched import layers
from cutlayer.engines.batched.compiler import Program
from cutlayer.engines.interface import Correction
from cutlayer.engines.optimizer import Learner, Optimizer
from cutlayer.models import Noise, Weights


class Pass:
    """Runs the program forwards when it is made."""

    def __init__(
        self,
        program: Program,
        learner: Learner,
        optimizer: Optimizer,
        noises: Sequence[Noise],
        inputs: Sequence[Any],
        correcting: tuple[Correction, Weights] | None = None,
    ) -> None:
        self._learner, self._optimizer, self._correcting = learner, optimizer, correcting
        self._tape = layers.Tape(noises, fuses=not optimizer.moments and not correcting)
        self._leaves = {
            name: learner.weights[name].detach().requires_grad_()
            for name in program.trainable
            if not (self._tape.fuses and name in program.fusable)
        }
        self.outputs = program.run(learner.weights | self._leaves, self._tape, *inputs)

    def update(
        self, slopes: Sequence[Tensor | None], lr: float, inputs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor | None]:
        """Returns the gradients of `inputs`, taken before the update."""
        fused = self._tape.fused
        wanted = [*inputs, *self._leaves.values(), *(y for *_, y in fused)]
        found = iter(gradients_of(self.outputs, slopes, wanted))
        at_inputs = [next(found) for _ in inputs]
        named = zip(self._leaves, found, strict=False)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        if self._correcting:
            correction, start = self._correcting
            for name, gradient in gradients.items():
                gradients[name] = correction(gradient, self._learner.weights[name], start[name])
        self._optimizer.step(self._learner, gradients, lr)
        for (weight, bias, x, _), slope in zip(fused, found, strict=True):
            if slope is not None:
                layers.descend_linear(weight, bias, x, slope, lr, self._optimizer.weight_decay)
        return at_inputs
