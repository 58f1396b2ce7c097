"""Trains a stack of copies of any graph, with PyTorch's own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutlayer.engines.batched.check import checked_program
from cutlayer.engines.batched.chunks import runs
from cutlayer.engines.batched.serving import SplitPrograms
from cutlayer.engines.batched.tape import Tape
from cutlayer.engines.interface import Correction
from cutlayer.engines.job import Job
from cutlayer.engines.losses import stacked_losses
from cutlayer.engines.optimizer import Learner
from cutlayer.engines.tally import Tally
from cutlayer.models import Weights, twin_count
from cutlayer.plan import Visit


class GraphTrainer:
    def __init__(self, job: Job) -> None:
        self._job, network, start = job, job.network, job.network.start()
        self._whole = checked_program(network.trace.whole, start, [network.example])
        if job.split:
            self._parts = SplitPrograms(job, job.split)

    def prepared(self, start: Weights) -> Weights:
        return start

    def alone(
        self, chunk: Sequence[Visit], starts: Sequence[Weights], correction: Correction | None
    ) -> tuple[Weights, Tally]:
        optimizer, tally = self._job.optimizer, Tally()
        twins = twin_count(starts[0])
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
        twins = twin_count(front | server.weights)
        stacks = [optimizer.start(_stack([front] * len(chunk)), trainable, 1) for chunk in chunks]
        for step in range(max(len(visit.batches) for chunk in chunks for visit in chunk)):
            for chunk, stack in zip(chunks, stacks, strict=True):
                for copies, place in runs(chunk, step, twins):
                    x, y = self._batch(copies, step, twins)
                    tape = Tape(copies, step, stack.at(place), optimizer, copies[0].rates[step])
                    activations, backward = self._parts.front.forward(tape, [x])
                    slopes = self._parts.serve(activations, y, tape, server, pace, twins, tally)
                    backward(slopes)
                    for _ in range(reuse - 1):
                        self._parts.front.forward(tape, [x])[1](slopes)
        return [stack.weights for stack in stacks], tally

    def _batch(self, copies: Sequence[Visit], step: int, twins: int) -> tuple[Tensor, Tensor]:
        rows = self._job.stacked_rows(copies[::twins], step, twins)
        x, y = self._job.federation.rows.take(rows.ravel())
        return x.view(*rows.shape, *x.shape[1:]), y.view(*rows.shape, *y.shape[1:])


def _stack(starts: Sequence[Weights]) -> Weights:
    return {name: torch.cat([start[name] for start in starts]).contiguous() for name in starts[0]}
