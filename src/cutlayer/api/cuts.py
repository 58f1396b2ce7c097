"""`cut_points`."""

import torch
from torch import Tensor, nn

from cutlayer import models
from cutlayer.training.machine import repeatable


def cut_points(model: nn.Module, example: Tensor) -> list[str]:
    """The names that `model.cut` accepts for this model, given a batch of its inputs.

    >>> cut_points(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.rand(2, 4))
    ['0', '1', '2']
    """
    with repeatable(None, "cpu"):
        module, rows = models.copy_module(model), example[torch.arange(3) % len(example)].detach()
        models.check_fit(module.eval(), rows)
        return models.cut_points(models.study(module, rows))
