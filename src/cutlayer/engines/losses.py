"""Each row's loss. Targets are class indices, or a row of numbers each."""

from torch import Tensor
from torch.nn import functional


def row_losses(loss: str, output: Tensor, targets: Tensor) -> Tensor:
    output = output.reshape(len(targets), -1)
    if loss == "cross-entropy":
        return functional.cross_entropy(output, targets, reduction="none")
    return (output - _as_numbers(targets, output.shape[1])).square().sum(dim=1) / 2


def stacked_losses(loss: str, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For (copy, row, ...) values: each row's loss, and the slope of each copy's mean loss."""
    copies, rows = targets.shape[:2]
    flat = (output.detach() if output.requires_grad else output).reshape(copies, rows, -1)
    if loss == "cross-entropy":
        logs, labels = flat.mT.log_softmax(dim=1), targets.unsqueeze(1)
        losses = logs.gather(1, labels).neg_()
        slope = logs.exp_().scatter_(1, labels, -1, reduce="add").div_(rows).mT
    else:
        errors = flat - _as_numbers(targets, flat.shape[2])
        losses, slope = errors.square().sum(dim=2) / 2, errors / rows
    return losses, slope.reshape_as(output)


def _as_numbers(targets: Tensor, outputs: int) -> Tensor:
    return targets if targets.is_floating_point() else functional.one_hot(targets, outputs)
