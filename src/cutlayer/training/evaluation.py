"""An evaluation scores a run's model overall, by class and by client."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from cutlayer.data import Rows
from cutlayer.engines import Engine, Job
from cutlayer.errors import InputError, describe
from cutlayer.models import Weights, first_twin
from cutlayer.sampling import draws
from cutlayer.sampling.draws import Indices
from cutlayer.tasks import OutputBatch, Scores, Task
from cutlayer.tasks.classification import ACCURACY, AUC, BALANCED, Classification, counts_by_class
from cutlayer.tasks.task import LOSS
from cutlayer.training.checkpoint import Progress

_ALWAYS = (LOSS, ACCURACY, BALANCED, AUC)
_MOST_ROWS_A_CLIENT = 2000  # of the test set, where each client has a model of its own to score


@dataclass(frozen=True)
class Evaluation:
    job: Job
    engine: Engine
    progress: Progress
    find_personal: Callable[[], Mapping[str, Weights]]

    @cached_property
    def personal(self) -> Mapping[str, Weights]:
        """Return the tensors in which clients' own models differ from the global one."""
        return self.find_personal()

    def model_of(self, client: str) -> Weights:
        return self.progress.output | self.personal.get(client, {})

    def by_client(self, role: str) -> dict[str, Scores]:
        """Score each client on its own rows, and with its own model if it has one."""
        clients, score = list(self.job.federation.clients), self.engine.score
        if not self.personal:
            return score(role, clients, self.progress.output)
        return {name: score(role, [name], self.model_of(name))[name] for name in clients}

    def on_rows(self, role: str) -> Scores:
        return Scores.joined(list(self.by_client(role).values()))

    def on_test_rows(self) -> Scores:
        """Score the test set, or else every client's held-out rows."""
        test = self.job.federation.test
        if self.progress.test_scores is not None:
            return self.progress.test_scores
        if test is None or (self.personal and self._each_has_a_test_set):
            return self.on_rows("holdout" if test is None else "test")
        return self.job.score(self.progress.output, test, np.arange(len(test)))

    def _measured(
        self, scores: Scores, prefix: str = "", by_client: bool = False
    ) -> dict[str, Any]:
        """Compute the task's metrics. The keys that every summary has are at least None."""
        own = (m for m in self.job.task.metrics if not (by_client and m.scope == "run"))
        found = dict.fromkeys(metric.name for metric in _ALWAYS) | {m.name: m(scores) for m in own}
        return {prefix + name: value for name, value in found.items()}

    def test_parts(self) -> tuple[Rows, list[tuple[Weights, Indices]]]:
        """Return the rows that `on_test_rows` scores, and which of them each model is given."""
        federation, test = self.job.federation, self.job.federation.test
        parts = [(self.model_of(name), own.holdout) for name, own in federation.clients.items()]
        if test is not None and self.personal and self._each_has_a_test_set:
            parts = [(self.model_of(name), own.test) for name, own in federation.clients.items()]
        elif test is not None:
            parts = [(self.progress.output, np.arange(len(test)))]
        return federation.rows if test is None else test, parts

    def test_batches(self) -> Iterator[tuple[Rows, Indices, OutputBatch]]:
        """Yield the outputs that `on_test_rows` scores, a batch at a time, after their rows."""
        rows, parts = self.test_parts()
        for model, indices in parts:
            for batch in self.job.outputs(first_twin(model), rows, indices):
                yield rows, indices[: batch.rows], batch
                indices = indices[batch.rows :]

    def own_metrics(
        self, metrics: Mapping[str, Callable[[Any, Any], Any]]
    ) -> dict[str, float | None]:
        """Give each of the user's metrics all the test rows' outputs and targets at once."""
        batches = [batch[:2] for _, _, batch in self.test_batches()]
        if not batches:
            raise InputError(
                "metrics: there are no rows to score. Set data.holdout, or give test=."
            )
        joined = self.job.task.as_given(*tree_map(_joined, *batches))
        found: dict[str, float | None] = {}
        for name, metric in metrics.items():
            try:
                value = float(metric(*tree_map_only(Tensor, Tensor.clone, joined)))
            except Exception as error:
                raise InputError(
                    f"metrics: {name!r} should return a number, and gave {describe(error)}"
                ) from error
            found[name] = value if math.isfinite(value) else None
        return found

    def summary(self) -> dict[str, Any]:
        federation, task, test = self.job.federation, self.job.task, self.on_test_rows()
        validation, held_out = self.on_rows("validation"), self.by_client("holdout")
        labels = federation.labels if isinstance(task, Classification) else None
        classes = [] if labels is None else federation.classes
        # Under DP-SGD nothing is counted from the training rows.
        counted = None if self.job.update.unit_clip else labels
        mixes = {
            name: np.zeros(0, int)
            if counted is None
            else np.bincount(counted[client.train], minlength=len(classes))
            for name, client in federation.clients.items()
        }
        basis = (
            "held-out rows" if any(map(len, held_out.values())) else "test set, in its class mix"
        )
        results, per_client = held_out, []
        if self._each_has_a_test_set:
            basis, results = "own test rows", self.by_client("test")
        for name, own in results.items():
            entry = {"name": name, "train_rows": len(federation.clients[name].train)}
            entry |= {"holdout_rows": len(held_out[name]), "class_counts": mixes[name].tolist()}
            entry |= self._measured(own, by_client=True)
            if "class mix" in basis and len(mixes[name]) and federation.test is not None:
                scores = self._own_test_scores(name) if name in self.personal else test
                entry["accuracy"] = _in_class_mix(scores, mixes[name])
            per_client.append(entry)
        trained = np.sum(list(mixes.values()), axis=0)
        return {
            "test_basis": "held-out rows" if federation.test is None else "test set",
            **scored(task, test, trained),
            "validation_rows": len(validation),
            **self._measured(validation, "validation_"),
            "per_client_basis": basis,
            "per_client": per_client,
        }

    @property
    def _each_has_a_test_set(self) -> bool:
        return any(len(client.test) for client in self.job.federation.clients.values())

    def _own_test_scores(self, client: str) -> Scores:
        test = self.job.federation.test
        assert test is not None
        rows = np.sort(draws.permutation(("test rows",), len(test))[:_MOST_ROWS_A_CLIENT])
        return self.job.score(self.model_of(client), test, rows)


def scored(task: Task, test: Scores, trained: Indices | None = None) -> dict[str, Any]:
    """Return a summary's keys about its test rows. `trained` counts each class's training rows."""
    values = {metric.test_key: metric(test) for metric in task.metrics}
    guesses = task.guessing(test) if len(test) else {}
    guessed = (m for m in task.metrics if m.name in guesses and values[m.test_key] is not None)
    classes = list(task.classes) if isinstance(task, Classification) else []
    trained = np.zeros(0, np.int64) if trained is None else trained
    return {
        "test_rows": len(test),
        **dict.fromkeys(metric.test_key for metric in _ALWAYS),
        **values,
        "guessing": {metric.test_key: float(guesses[metric.name]) for metric in guessed},
        **_by_class(classes, trained, test if classes else Scores()),
        **task.details(test),
    }


def _in_class_mix(scores: Scores, mix: Indices) -> float | None:
    rows, hits = counts_by_class(scores, len(mix))
    known = mix * (rows > 0)
    return float(np.average(hits / np.maximum(rows, 1), weights=known)) if known.any() else None


def _by_class(classes: list[Any], trained: Indices, test: Scores) -> dict[str, Any]:
    """Score each class, and the classes in thirds by their rows. The middle takes any left over."""
    tested, hits = counts_by_class(test, len(classes))
    recalls = hits / np.maximum(tested, 1)
    ranked = [index for index in np.argsort(-trained, kind="stable") if tested[index]]
    third = max(1, len(ranked) // 3)
    groups = np.split(np.array(ranked, int), [third, max(third, len(ranked) - third)])
    thirds = {
        f"{name}_accuracy": float(recalls[group].mean()) if len(group) else None
        for name, group in zip(("head", "middle", "tail"), groups, strict=True)
    }
    per_class = [
        {
            "class": label,
            "train_rows": int(trained[index]) if len(trained) else None,
            "test_rows": int(tested[index]),
            "accuracy": float(recalls[index]) if tested[index] else None,
        }
        for index, label in enumerate(classes)
    ]
    return thirds | {"per_class": per_class}


def _joined(*batches: Any) -> Any:
    """Join one leaf's batches. Shorter ones are padded with 0, or as ignored if they are whole."""
    first = batches[0]
    if not isinstance(first, Tensor):
        return first
    if not first.ndim:  # such as an auxiliary loss
        return torch.stack(batches).mean()
    shape = np.max([batch.shape for batch in batches], axis=0)
    fill = 0
    if first.is_signed() and not (first.is_floating_point() or first.is_complex()):
        fill = min([-1, *(int(batch.min()) for batch in batches if batch.numel())])
    whole, start = first.new_full((sum(map(len, batches)), *shape[1:]), fill), 0
    for batch in batches:
        whole[(slice(start, start + len(batch)), *map(slice, batch.shape[1:]))] = batch
        start += len(batch)
    return whole
