"""Trains clients a chunk at a time, each chunk as one stack of copies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutlayer.engines.backward import awaiting_gradient
from cutlayer.engines.batched.check import checked_program, run_alone
from cutlayer.engines.batched.chunks import chunked, runs
from cutlayer.engines.batched.program import Slopes
from cutlayer.engines.batched.tape import Tape
from cutlayer.engines.batched.workers import in_parallel
from cutlayer.engines.interface import Correction, Start, Trained, starting_weights
from cutlayer.engines.job import Job
from cutlayer.engines.link import Tally, size_of
from cutlayer.engines.losses import stacked_losses
from cutlayer.engines.optimizer import Learner
from cutlayer.engines.simulation import Simulation
from cutlayer.models import Weights, tensors_in
from cutlayer.plan import Visit

# A step's weights and activations should stay in a CPU's cache, and should fill a GPU.
_CHUNK_BYTES = {"cpu": 8_000_000, "cuda": 500_000_000}


class BatchedEngine(Simulation):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        network, start = job.network, job.network.start()
        self._device = network.example.device.type
        self._model_bytes = size_of(start)
        self._client_bytes = size_of(job.client_part.select(start))
        self._whole = checked_program(network.trace.whole, start, [network.example])
        if job.split:
            at_cut = run_alone(job.split.front, network.start(), [network.example])
            self._awaiting = awaiting_gradient(at_cut)
            self._front = checked_program(job.split.front, start, [network.example])
            self._back = checked_program(job.split.back, start, at_cut)
        self._step_bytes = cache(self._measure_step)

    def visit(
        self, visits: Sequence[Visit], start: Start, correction: Correction | None = None
    ) -> Iterator[Trained]:
        # Clients with as many rows as each other take the same steps, so they go side by side.
        visits = sorted(visits, key=lambda visit: -sum(map(len, visit.batches)))
        twins = len(next(iter(starting_weights(start, visits[0].client).values())))
        workers = min(len(visits), torch.get_num_threads() if self._device == "cpu" else 1)
        chunks = chunked(visits, self._most_in_chunk(visits, twins), workers)

        def train(chunk: Sequence[Visit]) -> tuple[Weights, Tally]:
            starts = [starting_weights(start, visit.client) for visit in chunk]
            return self._train_chunk(chunk, starts, twins, correction)

        results = in_parallel(train, chunks, workers) if workers > 1 else map(train, chunks)
        for chunk, (weights, tally) in zip(chunks, results, strict=True):
            self._tally.add(tally)
            yield self._finish(chunk, weights, twins)

    def interleave(
        self,
        visits: Sequence[Visit],
        front: Weights,
        server: Learner,
        server_pace: float = 1.0,
        reuse: int = 1,
    ) -> Iterator[Trained]:
        optimizer, trainable = self._job.optimizer, self._job.client_part.trainable
        twins = len(next(iter((front | server.weights).values())))
        chunks = chunked(visits, self._most_in_chunk(visits, twins), 1)
        stacks = [optimizer.start(_stack([front] * len(chunk)), trainable, 1) for chunk in chunks]
        for step in range(max(len(visit.batches) for visit in visits)):
            for chunk, stack in zip(chunks, stacks, strict=True):
                for copies, place in runs(chunk, step, twins):
                    x, y = self._batch(copies, step)
                    tape = Tape(copies, step, stack.at(place), optimizer, copies[0].rates[step])
                    activations, backward = self._front.forward(tape, [x])
                    slopes = self._serve(activations, y, tape, server, server_pace, twins)
                    backward(slopes)
                    for _ in range(reuse - 1):
                        self._front.forward(tape, [x])[1](slopes)
        for chunk, stack in zip(chunks, stacks, strict=True):
            yield self._finish(chunk, stack.weights, twins)

    def _most_in_chunk(self, visits: Sequence[Visit], twins: int) -> int:
        rows = max(len(visit.batches[0]) for visit in visits)
        each = twins * (self._model_bytes + rows * self._job.network.row_bytes)
        return max(1, _CHUNK_BYTES[self._device] // each)

    def _train_chunk(
        self,
        chunk: Sequence[Visit],
        starts: list[Weights],
        twins: int,
        correction: Correction | None,
    ) -> tuple[Weights, Tally]:
        """Over a lossless link the halves may be fused, so this runs the whole model."""
        optimizer, tally = self._job.optimizer, Tally()
        stack = optimizer.start(_stack(starts), self._job.network.inventory.trainable, 1)
        origins = Learner(_stack(starts) if correction else {}, {})
        for step in range(max(len(visit.batches) for visit in chunk)):
            for copies, place in runs(chunk, step, twins):
                x, y = self._batch(copies, step)
                learner = stack if len(copies) == len(chunk) * twins else stack.at(place)
                correcting = (correction, origins.at(place).weights) if correction else None
                tape = Tape(copies, step, learner, optimizer, copies[0].rates[step], correcting)
                (output,), backward = self._whole.forward(tape, [x])
                losses, slope = stacked_losses(self._job.loss, output, y)
                tally.add_losses(losses if twins == 1 else losses[::twins])
                backward([slope])
        return stack.weights, tally

    def _serve(
        self,
        activations: Sequence[Any],
        y: Tensor,
        fronts: Tape,
        server: Learner,
        pace: float,
        twins: int,
    ) -> Slopes:
        """The gradient at the cut for a stack of clients, whom the server takes one by one."""
        returned = []
        for first in range(0, len(y), twins):
            own = slice(first, first + twins)
            received = [a.detach()[own] if isinstance(a, Tensor) else a for a in activations]
            tape = Tape(fronts.visits[own], fronts.step, server, fronts.optimizer, fronts.lr * pace)
            (output,), backward = self._back.forward(tape, received, self._awaiting)
            losses, slope = stacked_losses(self._job.loss, output, y[own])
            self._tally.add_losses(losses if twins == 1 else losses[0])
            returned.append(backward([slope]))
        return [None if s[0] is None else torch.cat(s) for s in zip(*returned, strict=True)]

    def _batch(self, copies: Sequence[Visit], step: int) -> tuple[Tensor, Tensor]:
        rows = np.concatenate([self._job.rows(visit, step) for visit in copies])
        x, y = self._job.federation.rows.take(rows)
        return x.view(len(copies), -1, *x.shape[1:]), y.view(len(copies), -1, *y.shape[1:])

    def _finish(self, chunk: Sequence[Visit], weights: Weights, twins: int) -> Trained:
        """Count what would have crossed the link, and hand the stack over."""
        self._tally.bytes_up += len(chunk) * self._client_bytes
        self._tally.bytes_down += len(chunk) * self._client_bytes
        if self._job.split:
            for rows, steps in Counter(len(b) for visit in chunk for b in visit.batches).items():
                up, down = self._step_bytes(rows)
                self._tally.bytes_up += steps * up
                self._tally.bytes_down += steps * down
        weights = {name: t.view(len(chunk), twins, *t.shape[1:]) for name, t in weights.items()}
        return Trained([visit.client for visit in chunk], weights)

    def _measure_step(self, rows: int) -> tuple[int, int]:
        """The bytes up and down in one split step on a batch of this size."""
        x, y = self._job.federation.rows.take(np.zeros(rows, np.int64))
        activations = tensors_in(run_alone(self._job.client_part, self._job.network.start(), [x]))
        return size_of((activations, y)), size_of([t for t in activations if t.requires_grad])


def _stack(starts: Sequence[Weights]) -> Weights:
    return {name: torch.cat([start[name] for start in starts]) for name in starts[0]}
