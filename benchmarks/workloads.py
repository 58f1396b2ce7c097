"""What is timed: 100 iid clients, plain SGD, 10 local steps on batches of 32, float32."""

import statistics
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import cutlayer
from cutlayer.data import load_source

CLIENTS, STEPS, BATCH, LR = 100, 10, 32, 0.05


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    method: str
    active: int
    rounds: int  # in each turn
    source: str = "mnist"
    cut: str | None = None


WORKLOADS = (
    Workload("W1", "softmax", "fedavg", 100, 10),
    Workload("W2", "mlp", "fedavg", 20, 15),
    Workload("W3", "lenet5", "fedavg", 20, 6),
    Workload("W2-v1", "mlp", "sfl-v1", 20, 15, cut="relu1"),
    Workload("W3-v1", "lenet5", "sfl-v1", 20, 6, cut="pool1"),
    Workload("W2-ssl", "mlp", "ssl", 20, 10, cut="relu1"),
    Workload("W3-ssl", "lenet5", "ssl", 20, 5, cut="pool1"),
    Workload("W2-v2", "mlp", "sfl-v2", 20, 10, cut="relu1"),
    Workload("W3-v2", "lenet5", "sfl-v2", 20, 5, cut="pool1"),
    Workload("R8", "resnet8", "fedavg", 10, 3, "cifar10"),
    Workload("R8-ssl", "resnet8", "ssl", 10, 3, "cifar10", "relu"),
    Workload("R8-v2", "resnet8", "sfl-v2", 10, 3, "cifar10", "relu"),
)


@dataclass(frozen=True)
class Timing:
    round_ms: list[float]  # without the first round, which warms up
    accuracy: float

    @property
    def median(self) -> float:
        return statistics.median(self.round_ms)


@cache
def images(source: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training pixels and labels, then test pixels and labels."""
    loaded = load_source(source, None)
    assert loaded.test
    x, test_x = torch.from_numpy(loaded.train.x), torch.from_numpy(loaded.test.x)
    return x, torch.tensor(loaded.train.y).long(), test_x, torch.tensor(loaded.test.y).long()


def settings_of(workload: Workload) -> dict[str, Any]:
    train = {"rounds": workload.rounds, "clients_per_round": workload.active, "eval_every": 0}
    return {
        "data": {"clients": CLIENTS},
        "model": {"name": workload.model, "cut": workload.cut},
        "method": {"name": workload.method},
        "train": train | {"local_steps": STEPS, "batch_size": BATCH, "lr": LR, "device": "cpu"},
    }


def time_cutlayer(workload: Workload, overrides: Mapping[str, Any] | None = None) -> Timing:
    x, y, test_x, test_y = images(workload.source)
    with tempfile.TemporaryDirectory() as folder:
        result = cutlayer.run(
            settings_of(workload),
            data=(x, y),
            test=(test_x, test_y),
            overrides=overrides,
            out=folder,
            report=False,
            progress=False,
        )
        times = [1000 * line["seconds"] for line in result.metrics[1:]]
    return Timing(times, result.summary["test_accuracy"])
