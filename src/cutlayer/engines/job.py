"""A job is what an engine works on: the model, its partition, the rows, the task and the update."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from cutlayer.data import Federation, Rows
from cutlayer.engines.client_update import ClientUpdate
from cutlayer.models import Network, Partition, Weights, first_twin
from cutlayer.sampling import Visit, draws
from cutlayer.sampling.draws import Indices
from cutlayer.tasks import OutputBatch, Scores, Task
from cutlayer.tasks.classification import Classification
from cutlayer.tasks.task import Loss

_SCORING_BATCH_BYTES = 16_000_000


@dataclass(frozen=True)
class Inheritance:
    """This is what a run owes to the earlier runs from whose model it starts."""

    notes: Sequence[str] = ()
    accounts: Sequence[dict[str, Any]] = ()  # of the privacy that each spent, the oldest first


class Attack(NamedTuple):
    kind: str  # a value of `faults.attack`
    clients: frozenset[str]


@dataclass(frozen=True)
class Job:
    network: Network
    partition: Partition
    federation: Federation
    task: Task
    update: ClientUpdate
    local: tuple[str, ...] = ()  # the tensors of a client's part that a visit does not exchange
    pooled: bool = False  # one client holds every row
    shares_server: bool = False  # all the clients train against one server part
    inherited: Inheritance = field(default_factory=Inheritance)
    attack: Attack | None = None
    adjusts_locally: bool = False  # each client's logits, by its own class counts

    @property
    def device(self) -> torch.device:
        return self.network.device

    def loss_of(self, client: str) -> Loss:
        """Return what a client's steps descend."""
        if self.pooled or not self.adjusts_locally:
            return self.task.loss
        if client not in self._own_losses:
            labels, own = self.federation.labels, self.federation.clients[client]
            assert isinstance(self.task, Classification) and labels is not None
            self._own_losses[client] = self.task.adjusted_to(labels[own.train]).loss
        return self._own_losses[client]

    @cached_property
    def _own_losses(self) -> dict[str, Loss]:
        return {}

    def exchanged(self, weights: Weights) -> Weights:
        """Select the tensors that go to a client before its visit, and come back after it."""
        own = self.partition.client.select(weights)
        return {name: tensor for name, tensor in own.items() if name not in self.local}

    def batch(self, visit: Visit, step: int, twin: int = 0) -> tuple[Any, Any]:
        """Draw a step's inputs and targets. Twins get the same augmentation."""
        rows = self.rows(visit.of_twin(twin) if visit.swaps else visit, range(step, step + 1), 1)[0]
        return self.federation.rows.draw(rows, (*visit.key, "augment", step))

    def rows(self, visit: Visit, steps: range, twins: int) -> Indices:
        """Return the batches of these steps end to end, as (twin, row)."""
        own = self.pool if self.pooled else self.federation.clients[visit.client].train
        drawn = own[np.concatenate(visit.batches[steps.start : steps.stop])]
        rows = drawn[None].repeat(twins, axis=0)
        for twin, row, replacement in visit.swaps:
            rows[twin, drawn == row] = replacement
        return rows

    def stacked_rows(self, visits: Sequence[Visit], step: int, twins: int) -> Indices:
        """Return one step's batches, which have one size, as (visit × twin, row)."""
        return np.concatenate([self.rows(visit, range(step, step + 1), twins) for visit in visits])

    @cached_property
    def pool(self) -> Indices:
        return np.sort(np.concatenate([c.train for c in self.federation.clients.values()]))

    def score(self, weights: Weights, rows: Rows, indices: Indices) -> Scores:
        """Score the first twin on these rows."""
        with torch.no_grad():
            return self.task.score(self.outputs(first_twin(weights), rows, indices))

    def outputs(self, model: Weights, rows: Rows, indices: Indices) -> Iterator[OutputBatch]:
        """Yield each batch's outputs in evaluation mode, with its targets."""
        network = self.network
        size = max(8 if network.ragged else 32, _SCORING_BATCH_BYTES // network.row_bytes)
        # Pooling is several times faster with the channels last, and kernels pass that layout on.
        last = torch.channels_last
        kernels = {
            name: t.to(memory_format=last)
            for name, t in model.items()
            if t.ndim == 4 and not t.is_complex()
        }
        draws.seed_globals(("evaluation",))  # some models draw even when evaluating
        for start in range(0, len(indices), size):
            batch, output = indices[start : start + size], None
            with torch.no_grad():
                if kernels:
                    x, y = rows.take(batch)
                    with suppress(RuntimeError):  # `view` refuses that layout
                        output = network.output(model | kernels, x)
                if output is None:
                    (x, y), kernels = rows.take(batch), {}
                    output = network.output(model, x)
            yield OutputBatch(output, y, len(batch))
