"""What the layers of one pass share: whose copies they are, and how their weights learn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cutlayer.engines.interface import Correction
from cutlayer.engines.noise import StepNoise
from cutlayer.engines.optimizer import Learner, Optimizer
from cutlayer.models import Weights
from cutlayer.plan import Visit


@dataclass
class Tape:
    visits: Sequence[Visit]  # one for each copy
    step: int
    learner: Learner
    optimizer: Optimizer
    lr: float
    correcting: tuple[Correction, Weights] | None = None  # with the starting weights
    # Each fused linear layer's weight and bias names, input and output.
    fused: list[tuple[str, str | None, Tensor, Tensor]] = field(default_factory=list)

    @property
    def fuses(self) -> bool:
        return not self.optimizer.moments and not self.correcting

    def mask(self, x: Tensor, path: str, drop: float, axes: int) -> Tensor:
        one = x[0]
        noises = (StepNoise(visit, self.step) for visit in self.visits)
        return torch.stack([noise.mask(one, path, drop, axes) for noise in noises])

    def learn(self, gradients: Mapping[str, Tensor]) -> None:
        if self.correcting:
            (correct, start), weights = self.correcting, self.learner.weights
            gradients = {n: correct(g, weights[n], start[n]) for n, g in gradients.items()}
        self.optimizer.step(self.learner, gradients, self.lr)

    def learn_linear(self, weight: str, bias: str | None, x: Tensor, slope: Tensor) -> None:
        """Plain SGD happens inside the product that gives the gradient, which is never stored."""
        gradients = {bias: slope.sum(dim=1)} if bias else {}
        if self.fuses:
            kept = 1 - self.lr * self.optimizer.weight_decay
            self.learner.weights[weight].baddbmm_(slope.mT, x, beta=kept, alpha=-self.lr)
        else:
            gradients[weight] = slope.mT.bmm(x)
        self.learn(gradients)
