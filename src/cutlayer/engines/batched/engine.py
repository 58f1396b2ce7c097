"""Trains clients a chunk at a time, each chunk as one stack of copies."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cutlayer.engines.backward import as_inputs, awaiting_gradient
from cutlayer.engines.batched.check import TRIAL_NOISE, checked_program
from cutlayer.engines.batched.stack import Pass
from cutlayer.engines.interface import Correction, Start, Trained, starting_weights
from cutlayer.engines.job import Job
from cutlayer.engines.link import Tally, size_of
from cutlayer.engines.losses import row_losses
from cutlayer.engines.noise import StepNoise
from cutlayer.engines.optimizer import Learner
from cutlayer.engines.simulation import Simulation
from cutlayer.models import Weights, tensors_in
from cutlayer.plan import Visit

_CHUNK_BYTES = {"cpu": 16_000_000, "cuda": 500_000_000}


class BatchedEngine(Simulation):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        network, start = job.network, job.network.start()
        self._model_bytes = size_of(start)
        self._client_bytes = size_of(job.client_part.select(start))
        self._whole = checked_program(network.trace.whole, start, (network.example,))
        if job.split:
            self._front = checked_program(job.split.front, start, (network.example,))
            at_cut = job.split.front(network.start(), TRIAL_NOISE, network.example.clone())
            self._back = checked_program(job.split.back, start, at_cut)
        self._step_bytes = cache(self._measure_step)

    def visit(
        self, visits: Sequence[Visit], start: Start, correction: Correction | None = None
    ) -> Iterator[Trained]:
        # Clients with as many rows as each other take the same steps, so they go side by side.
        visits = sorted(visits, key=lambda visit: -sum(map(len, visit.batches)))
        twins = len(next(iter(starting_weights(start, visits[0].client).values())))
        for chunk in self._chunks(visits, twins):
            starts = [starting_weights(start, visit.client) for visit in chunk]
            yield self._train_chunk(chunk, starts, twins, correction)

    def interleave(
        self,
        visits: Sequence[Visit],
        front: Weights,
        server: Learner,
        server_pace: float = 1.0,
        reuse: int = 1,
    ) -> Iterator[Trained]:
        optimizer = self._job.optimizer
        twins = len(next(iter((front | server.weights).values())))
        chunks = list(self._chunks(visits, twins))
        stacks = [
            optimizer.start(_stack([front] * len(chunk)), self._front.trainable, 1)
            for chunk in chunks
        ]
        for step in range(max(len(visit.batches) for visit in visits)):
            for chunk, stack in zip(chunks, stacks, strict=True):
                for run, copies in _runs(chunk, step, twins):
                    x, y, noises = self._batch(run, step, twins)
                    lr, fronts = run[0].rates[step], stack.at(copies)
                    forward = Pass(self._front, fronts, optimizer, noises, [x])
                    slopes = self._serve(
                        forward.outputs, y, noises, server, lr * server_pace, twins
                    )
                    forward.update(slopes, lr)
                    for _ in range(reuse - 1):
                        Pass(self._front, fronts, optimizer, noises, [x]).update(slopes, lr)
        for chunk, stack in zip(chunks, stacks, strict=True):
            yield self._finish(chunk, stack.weights, twins)

    def _chunks(self, visits: Sequence[Visit], twins: int) -> Iterator[Sequence[Visit]]:
        """Equal chunks, small enough that a step's weights and activations stay in the cache."""
        rows = max(len(visit.batches[0]) for visit in visits)
        each = twins * (self._model_bytes + rows * self._job.network.row_bytes)
        most = max(1, _CHUNK_BYTES[self._job.network.example.device.type] // each)
        count = -(-len(visits) // most)
        bounds = [len(visits) * index // count for index in range(count + 1)]
        return (visits[first:last] for first, last in itertools.pairwise(bounds))

    def _train_chunk(
        self,
        chunk: Sequence[Visit],
        starts: list[Weights],
        twins: int,
        correction: Correction | None,
    ) -> Trained:
        """Over a lossless link the halves may be fused, so this runs the whole model."""
        optimizer = self._job.optimizer
        stack = optimizer.start(_stack(starts), self._whole.trainable, 1)
        origins = Learner(_stack(starts) if correction else {}, {})
        for step in range(max(len(visit.batches) for visit in chunk)):
            for run, copies in _runs(chunk, step, twins):
                x, y, noises = self._batch(run, step, twins)
                learner = stack if len(run) == len(chunk) else stack.at(copies)
                correcting = (correction, origins.at(copies).weights) if correction else None
                forward = Pass(self._whole, learner, optimizer, noises, [x], correcting)
                slope = self._loss_slope(forward.outputs[0], y, twins, self._tally)
                forward.update([slope], run[0].rates[step])
        return self._finish(chunk, stack.weights, twins)

    def _serve(
        self,
        activations: tuple[Any, ...],
        y: Tensor,
        noises: Sequence[StepNoise],
        server: Learner,
        lr: float,
        twins: int,
    ) -> list[Tensor | None]:
        """The gradient at the cut for a stack of clients, whom the server takes one by one."""
        awaiting, returned = awaiting_gradient(activations), []
        for first in range(0, len(y), twins):
            own = slice(first, first + twins)
            received = tree_map_only(Tensor, lambda t: t.detach()[own], activations)  # noqa: B023
            inputs, leaves = as_inputs(received, awaiting)
            forward = Pass(self._back, server, self._job.optimizer, noises[own], inputs)
            slope = self._loss_slope(forward.outputs[0], y[own], twins, self._tally)
            returned.append(forward.update([slope], lr, leaves))
        return [
            None if slopes[0] is None else torch.cat(slopes)
            for slopes in zip(*returned, strict=True)
        ]

    def _batch(
        self, run: Sequence[Visit], step: int, twins: int
    ) -> tuple[Tensor, Tensor, list[StepNoise]]:
        copies = [visit for visit in run for _ in range(twins)]
        rows = np.concatenate([self._job.rows(visit, step) for visit in copies])
        x, y = (t.unflatten(0, (len(copies), -1)) for t in self._job.federation.rows.take(rows))
        return x, y, [StepNoise(visit, step) for visit in copies]

    def _loss_slope(self, output: Tensor, y: Tensor, twins: int, tally: Tally) -> Tensor:
        leaf = output.detach().requires_grad_()
        losses = row_losses(self._job.loss, leaf, y.flatten(0, 1)).view(y.shape[:2])
        tally.add_losses(losses[::twins])
        return torch.autograd.grad(losses, leaf, torch.full_like(losses, 1 / y.shape[1]))[0]

    def _finish(self, chunk: Sequence[Visit], weights: Weights, twins: int) -> Trained:
        """Count what would have crossed the link, and hand the stack over."""
        steps = [self._step_bytes(len(batch)) for visit in chunk for batch in visit.batches]
        self._tally.bytes_up += len(chunk) * self._client_bytes + sum(up for up, _ in steps)
        self._tally.bytes_down += len(chunk) * self._client_bytes + sum(down for _, down in steps)
        weights = {name: tensor.unflatten(0, (-1, twins)) for name, tensor in weights.items()}
        return Trained([visit.client for visit in chunk], weights)

    def _measure_step(self, rows: int) -> tuple[int, int]:
        """The bytes up and down in one step on a batch of this size."""
        if self._job.split is None:
            return 0, 0
        front = self._job.split.front
        weights = self._job.network.start()
        for name in front.trainable:
            weights[name].requires_grad_()
        x, y = self._job.federation.rows.take(np.zeros(rows, np.int64))
        activations = tensors_in(front(weights, TRIAL_NOISE, x))
        return size_of((activations, y)), size_of([t for t in activations if t.requires_grad])


def _stack(starts: Sequence[Weights]) -> Weights:
    return {name: torch.cat([start[name] for start in starts]) for name in starts[0]}


def _runs(chunk: Sequence[Visit], step: int, twins: int) -> Iterator[tuple[list[Visit], slice]]:
    """Neighbours whose batches have one size and step size, with their place in the stack.

    Stacking only those needs no padding, so batch norm sees exactly its own rows.
    """

    def kind(visit: Visit) -> tuple[int, float] | None:
        return (len(visit.batches[step]), visit.rates[step]) if step < len(visit.batches) else None

    first = 0
    for active, group in itertools.groupby(chunk, kind):
        run = list(group)
        if active:
            yield run, slice(first * twins, (first + len(run)) * twins)
        first += len(run)
