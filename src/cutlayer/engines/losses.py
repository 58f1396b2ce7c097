"""Losses. Targets are class indices, a row of numbers each, or a row of next tokens each."""

from torch import Tensor
from torch.nn import functional


def step_losses(loss: str, output: Tensor, targets: Tensor) -> Tensor:
    """The terms whose mean a step descends: one for each row, or for each token but padding."""
    if not are_tokens(targets):
        return row_losses(loss, output, targets)
    return _token_losses(output, targets)[targets >= 0]


def are_tokens(targets: Tensor) -> bool:
    return targets.ndim == 2 and not targets.is_floating_point()


def _token_losses(output: Tensor, targets: Tensor) -> Tensor:
    """(row, position), with 0 where the target is -1, which is padding."""
    flat = output.flatten(0, 1), targets.flatten()
    return functional.cross_entropy(*flat, ignore_index=-1, reduction="none").view_as(targets)


def row_losses(loss: str, output: Tensor, targets: Tensor) -> Tensor:
    """Of a text, the mean over its tokens."""
    if are_tokens(targets):
        by_position = output.reshape(*targets.shape, -1)
        return _token_losses(by_position, targets).sum(dim=1) / (targets >= 0).sum(dim=1)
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
