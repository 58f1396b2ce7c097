"""Each row's loss. Targets are class indices, or a row of numbers each."""

from torch import Tensor
from torch.nn import functional


def row_losses(loss: str, output: Tensor, targets: Tensor) -> Tensor:
    output = output.reshape(len(targets), -1)
    if loss == "cross-entropy":
        return functional.cross_entropy(output, targets, reduction="none")
    if not targets.is_floating_point():
        targets = functional.one_hot(targets, output.shape[1])
    return (output - targets).square().sum(dim=1) / 2
