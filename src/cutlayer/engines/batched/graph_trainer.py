"""Trains a stack of copies of any graph, with PyTorch's own operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlayer.engines.backward import awaiting_gradient
from cutlayer.engines.batched.check import checked_program, run_alone
from cutlayer.engines.batched.chunks import runs
from cutlayer.engines.batched.program import Slopes
from cutlayer.engines.batched.tape import Tape
from cutlayer.engines.interface import Correction
from cutlayer.engines.job import Job
from cutlayer.engines.link import Tally
from cutlayer.engines.losses import stacked_losses
from cutlayer.engines.optimizer import Learner
from cutlayer.models import Weights
from cutlayer.plan import Visit


class GraphTrainer:
    def __init__(self, job: Job) -> None:
        self._job, network, start = job, job.network, job.network.start()
        self._whole = checked_program(network.trace.whole, start, [network.example])
        if job.split:
            at_cut = run_alone(job.split.front, network.start(), [network.example])
            self._awaiting = awaiting_gradient(at_cut)
            self._front = checked_program(job.split.front, start, [network.example])
            self._back = checked_program(job.split.back, start, at_cut)

    def prepared(self, start: Weights) -> Weights:
        return start

    def alone(
        self, chunk: Sequence[Visit], starts: Sequence[Weights], correction: Correction | None
    ) -> tuple[Weights, Tally]:
        optimizer, tally = self._job.optimizer, Tally()
        twins = len(next(iter(starts[0].values())))
        stack = optimizer.start(_stack(starts), self._job.network.inventory.trainable, 1)
        origins = Learner(_stack(starts) if correction else {}, {})
        for step in range(max(len(visit.batches) for visit in chunk)):
            for copies, place in runs(chunk, step, twins):
                x, y = self._batch(copies, step, twins)
                learner = stack if len(copies) == len(chunk) * twins else stack.at(place)
                correcting = (correction, origins.at(place).weights) if correction else None
                tape = Tape(copies, step, learner, optimizer, copies[0].rates[step], correcting)
                (output,), backward = self._whole.forward(tape, [x])
                losses, slope = stacked_losses(self._job.loss, output, y)
                tally.add_losses(losses if twins == 1 else losses[::twins])
                backward([slope])
        return stack.weights, tally

    def interleaved(
        self,
        chunks: Sequence[Sequence[Visit]],
        front: Weights,
        server: Learner,
        pace: float,
        reuse: int,
    ) -> tuple[list[Weights], Tally]:
        """A chunk's fronts run as one stack, since none depends on another within a step."""
        optimizer, trainable, tally = self._job.optimizer, self._job.client_part.trainable, Tally()
        twins = len(next(iter((front | server.weights).values())))
        stacks = [optimizer.start(_stack([front] * len(chunk)), trainable, 1) for chunk in chunks]
        for step in range(max(len(visit.batches) for chunk in chunks for visit in chunk)):
            for chunk, stack in zip(chunks, stacks, strict=True):
                for copies, place in runs(chunk, step, twins):
                    x, y = self._batch(copies, step, twins)
                    tape = Tape(copies, step, stack.at(place), optimizer, copies[0].rates[step])
                    activations, backward = self._front.forward(tape, [x])
                    slopes = self._serve(activations, y, tape, server, pace, twins, tally)
                    backward(slopes)
                    for _ in range(reuse - 1):
                        self._front.forward(tape, [x])[1](slopes)
        return [stack.weights for stack in stacks], tally

    def _serve(
        self,
        activations: Sequence[Any],
        y: Tensor,
        fronts: Tape,
        server: Learner,
        pace: float,
        twins: int,
        tally: Tally,
    ) -> Slopes:
        """The gradient at the cut for a stack of clients, whom the server takes one by one."""
        returned = []
        for first in range(0, len(y), twins):
            own = slice(first, first + twins)
            received = [a.detach()[own] if isinstance(a, Tensor) else a for a in activations]
            tape = Tape(fronts.visits[own], fronts.step, server, fronts.optimizer, fronts.lr * pace)
            (output,), backward = self._back.forward(tape, received, self._awaiting)
            losses, slope = stacked_losses(self._job.loss, output, y[own])
            tally.add_losses(losses if twins == 1 else losses[0])
            returned.append(backward([slope]))
        return [None if s[0] is None else _joined(s) for s in zip(*returned, strict=True)]

    def _batch(self, copies: Sequence[Visit], step: int, twins: int) -> tuple[Tensor, Tensor]:
        rows = self._job.stacked_rows(copies[::twins], step, twins)
        x, y = self._job.federation.rows.take(rows.ravel())
        return x.view(*rows.shape, *x.shape[1:]), y.view(*rows.shape, *y.shape[1:])


def _stack(starts: Sequence[Weights]) -> Weights:
    return {name: torch.cat([start[name] for start in starts]).contiguous() for name in starts[0]}


def _joined(slopes: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(slopes)) if len(slopes) > 1 else slopes[0]
