"""One server half that takes a stack of clients one by one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutlayer.engines.backward import awaiting_gradient
from cutlayer.engines.batched.check import checked_program, run_alone
from cutlayer.engines.batched.program import NotStackableError, Slopes
from cutlayer.engines.batched.tape import Tape
from cutlayer.engines.job import Job
from cutlayer.engines.losses import stacked_losses
from cutlayer.engines.optimizer import Learner
from cutlayer.engines.tally import Tally
from cutlayer.models import Split


class SplitPrograms:
    def __init__(self, job: Job, split: Split) -> None:
        self._loss, self._split = job.loss, split
        start, example = job.network.start(), job.network.example
        sent, kept = split.parted(run_alone(split.front, job.network.start(), [example]))
        self.front = checked_program(split.front, start, [example])
        self._back, self._sent = checked_program(split.back, start, sent), awaiting_gradient(sent)
        if split.tail:
            if tied := sorted({*split.front.trainable} & {*split.tail.trainable}):
                raise NotStackableError(f"its front and its tail both train {tied[0]}")
            inputs = [*kept, *run_alone(split.back, job.network.start(), sent)]
            self._tail = checked_program(split.tail, start, inputs)
            self._into_tail, self._kept = awaiting_gradient(inputs), sum(awaiting_gradient(kept))

    def serve(
        self,
        activations: Sequence[Any],
        y: Tensor,
        clients: Tape,
        server: Learner,
        pace: float,
        twins: int,
        tally: Tally,
    ) -> Slopes:
        """The slopes of the fronts' outputs. The server and any tails learn on the way."""

        def slope_of(output: Tensor, own: slice) -> Slopes:
            losses, slope = stacked_losses(self._loss, output, y[own])
            tally.add_losses(losses if twins == 1 else losses[0])
            return [slope]

        found = []
        for first in range(0, len(y), twins):
            own = slice(first, first + twins)
            sent, kept = self._split.parted(_detached(activations, own))
            tape = Tape(
                clients.visits[own], clients.step, server, clients.optimizer, clients.lr * pace
            )
            outputs, backward = self._back.forward(tape, sent, self._sent)
            if not self._split.tail:
                found.append(backward(slope_of(outputs[0], own)))
                continue
            tail = replace(tape, learner=clients.learner.at(own), lr=clients.lr)
            inputs = [*kept, *_detached(outputs, slice(None))]
            (output,), tail_backward = self._tail.forward(tail, inputs, self._into_tail)
            slopes = tail_backward(slope_of(output, own))
            found.append([*backward(slopes[self._kept :]), *slopes[: self._kept]])
        return [None if s[0] is None else _joined(s) for s in zip(*found, strict=True)]


def _detached(values: Sequence[Any], copies: slice) -> list[Any]:
    return [value.detach()[copies] if isinstance(value, Tensor) else value for value in values]


def _joined(slopes: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(slopes)) if len(slopes) > 1 else slopes[0]
