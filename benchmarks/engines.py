"""The default engine against the eager one, where stacking has the least to offer."""

from functools import partial
from typing import Any

from benchmarks.table import header, in_turn, row
from benchmarks.workloads import Workload, time_cutlayer

_CASES: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "softmax, Adam": ("softmax", "mnist", 10, {"train.optimizer": "adam", "train.lr": 0.001}),
    "mlp, dropout": ("mlp", "mnist", 10, {"model.dropout": 0.2}),
    "mlp 1024-1024": ("mlp", "mnist", 4, {"model.hidden": [1024, 1024]}),
    "lenet5, momentum": ("lenet5", "mnist", 4, {"train.momentum": 0.5}),
    "lenet5, dropout": ("lenet5", "mnist", 4, {"model.dropout": 0.2}),
    "cnn": ("cnn", "mnist", 3, {"train.local_steps": 4}),
    "resnet8": ("resnet8", "cifar10", 3, {"train.local_steps": 3}),
    "resnet18": ("resnet18", "cifar10", 2, {"train.local_steps": 1, "train.batch_size": 16}),
}
_METHODS = ("sfl-v1", "ssl", "sfl-v2")


def auto_against_eager(turns: int) -> None:
    header("Eager's time over auto's", *_METHODS)
    for name, (model, source, active, changes) in _CASES.items():
        ratios = []
        for method in _METHODS:
            workload = Workload(name, model, method, active, 4, source)
            runs = (changes | {"train.engine": engine} for engine in ("auto", "eager"))
            auto, eager = in_turn(turns, *(partial(time_cutlayer, workload, r, 64) for r in runs))
            ratios.append(f"{eager.median / auto.median:.2f}×")
        row(name, *ratios)
