"""The graph trainer trains a stack of copies of any graph, with PyTorch's own operations."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from cutlayer.engines.batched.compiler import checked_program, run_alone
from cutlayer.engines.batched.program import NotStackableError, Program, Tape
from cutlayer.engines.batched.scheduling import runs
from cutlayer.engines.client_update import ClientUpdate, Learner
from cutlayer.engines.job import Job
from cutlayer.engines.link import RoundStats
from cutlayer.engines.step import Gradients, as_inputs, backpropagate, need_gradients
from cutlayer.models import Owner, Weights, twin_count
from cutlayer.models.partition import Edge, Stage, shared_out
from cutlayer.sampling import Visit
from cutlayer.tasks import Loss
from cutlayer.tasks.classification import CROSS_ENTROPY
from cutlayer.tasks.regression import SQUARED_ERROR, as_numbers


class GraphTrainer:
    def __init__(self, job: Job) -> None:
        self._job, network = job, job.network
        self._whole = checked_program(network.trace.whole, network.start(), [network.example])
        self._programs: dict[Stage, Program] = {}
        self._needed: dict[Edge, list[bool]] = {}  # which of its tensors need a gradient
        if job.partition.is_split:
            self._compile_stages()

    def _compile_stages(self) -> None:
        network, values, trained = self._job.network, dict[Edge, Sequence[Any]](), set[str]()
        for stage in self._job.partition.stages:
            if tied := trained.intersection(stage.tensors.trainable):
                raise NotStackableError(f"its front and its tail both train {min(tied)}")
            trained.update(stage.tensors.trainable)
            inputs = [value for edge in stage.incoming for value in values[edge]]
            inputs = inputs if stage.incoming else [network.example]
            self._programs[stage] = checked_program(stage.part, network.start(), inputs)
            values |= stage.by_edge(run_alone(stage.part, network.start(), inputs))
        self._needed = {edge: need_gradients(own) for edge, own in values.items()}

    def prepared(self, start: Weights) -> Weights:
        return start

    def alone(
        self, chunk: Sequence[Visit], starts: Sequence[Weights], update: ClientUpdate
    ) -> tuple[Weights, RoundStats]:
        twins, stats = twin_count(starts[0]), RoundStats()
        stack = update.start(_stack(starts), self._job.network.inventory.trainable, 1)
        for step in range(max(len(visit.batches) for visit in chunk)):
            for copies, place in runs(chunk, step, twins):
                x, y = self._batch(copies, step, twins)
                learner = stack if len(copies) == len(chunk) * twins else stack.at(place)
                tape = Tape(copies, step, learner, update, copies[0].rates[step])
                outputs, backward = self._whole.forward(tape, [x])
                backward(self._loss_gradients(outputs, y, tape, twins, stats))
        return stack.weights, stats

    def interleaved(
        self, chunks: Sequence[Sequence[Visit]], front: Weights, server: Learner, lr_factor: float
    ) -> tuple[list[Weights], RoundStats]:
        """Run a chunk's first stages as one stack, since none depends on another within a step."""
        update, partition, stats = self._job.update, self._job.partition, RoundStats()
        first, twins = self._programs[partition.stages[0]], twin_count(front | server.weights)
        trainable = partition.client.trainable
        stacks = [update.start(_stack([front] * len(chunk)), trainable, 1) for chunk in chunks]
        for step in range(max(len(visit.batches) for chunk in chunks for visit in chunk)):
            for chunk, stack in zip(chunks, stacks, strict=True):
                for copies, place in runs(chunk, step, twins):
                    x, y = self._batch(copies, step, twins)
                    tape = Tape(copies, step, stack.at(place), update, copies[0].rates[step])
                    activations, backward = first.forward(tape, [x])
                    serving = replace(tape, learner=server, lr=tape.lr * lr_factor)
                    served = [
                        self._serve(activations, y, slice(at, at + twins), tape, serving, stats)
                        for at in range(0, len(copies), twins)
                    ]
                    gradients = list(map(_joined, zip(*served, strict=True)))
                    backward(gradients)
                    for _ in range(update.reuse - 1):
                        first.forward(tape, [x])[1](gradients)
        return [stack.weights for stack in stacks], stats

    def _serve(
        self,
        activations: Sequence[Any],
        y: Any,
        own: slice,
        clients: Tape,
        server: Tape,
        stats: RoundStats,
    ) -> Gradients:
        """Train the later stages for one client's twins, and return its first stage's gradients."""
        first, *later = self._job.partition.stages
        values, backwards, visits = (
            first.by_edge(_detached(activations, own)),
            [],
            server.visits[own],
        )
        for stage in later:
            if stage.owner is Owner.SERVER:
                tape = Tape(visits, server.step, server.learner, server.update, server.lr)
            else:
                tape = replace(clients, visits=visits, learner=clients.learner.at(own))
            inputs = [value for edge in stage.incoming for value in values[edge]]
            needed = [flag for edge in stage.incoming for flag in self._needed[edge]]
            outputs, backward = self._programs[stage].forward(tape, inputs, needed)
            if stage.outgoing:
                values |= stage.by_edge(_detached(outputs, slice(None)))
            backwards.append(backward)
        at_loss = self._loss_gradients(outputs, _picked(y, own), tape, len(visits), stats)
        gradients: dict[Edge, Gradients] = {}
        for stage in reversed(later):
            given = [g for edge in stage.outgoing for g in gradients[edge]]
            found = backwards.pop()(given if stage.outgoing else at_loss)
            gradients |= shared_out(found, {e: sum(self._needed[e]) for e in stage.incoming})
        return [gradient for edge in first.outgoing for gradient in gradients[edge]]

    def _batch(self, copies: Sequence[Visit], step: int, twins: int) -> Any:
        """Return the inputs and the targets, with the leading axes (copy, row)."""
        job = self._job
        if job.federation.rows.is_random:
            batches = (job.batch(visit, step, at % twins) for at, visit in enumerate(copies))
            return tree_map(lambda *tensors: torch.stack(tensors), *batches)
        rows = job.stacked_rows(copies[::twins], step, twins)
        return tuple(
            _unflattened(own, rows.shape) for own in job.federation.rows.take(rows.ravel())
        )

    def _loss_gradients(
        self, outputs: Sequence[Any], y: Any, tape: Tape, twins: int, stats: RoundStats
    ) -> Gradients:
        """Return the gradients of each copy's mean loss, and note the losses of each first twin."""
        loss, rows = self._job.task.loss, len(tape.visits[0].batches[tape.step])
        if loss in (CROSS_ENTROPY, SQUARED_ERROR):
            losses, gradient = _closed_form(loss, outputs[0].detach(), y)
            stats.add_losses(losses[::twins])
            return [gradient.reshape_as(outputs[0])] if outputs[0].requires_grad else []
        given, leaves = as_inputs(_detached(outputs, slice(None)), need_gradients(outputs))
        if loss.by_term is None:  # the rows are independent, so all the copies' go in one call
            terms = loss.by_row(given[0].flatten(0, 1), y.flatten(0, 1)).view(-1, rows)
            stats.add_losses(terms.detach()[::twins])
            return backpropagate(terms, [torch.full_like(terms, 1 / rows)], leaves)
        tree = self._job.network.output_tree
        each = [
            self._job.loss_of(visit.client).terms(tree(_picked(given, at)), _picked(y, at), rows)
            for at, visit in enumerate(tape.visits)
        ]
        stats.add_losses(torch.cat(each[::twins]).detach())
        total = torch.stack([own.mean() for own in each]).sum()
        return backpropagate(total, [torch.ones_like(total)] if total.requires_grad else [], leaves)


def _closed_form(loss: Loss, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's loss and each copy's gradient, for the two commonest losses."""
    copies, rows = y.shape[:2]
    flat = output.reshape(copies, rows, -1)
    if loss is CROSS_ENTROPY:
        logs, labels = flat.mT.log_softmax(dim=1), y.unsqueeze(1)
        losses = logs.gather(1, labels).neg_()
        return losses, logs.exp_().scatter_(1, labels, -1, reduce="add").div_(rows).mT
    errors = flat - as_numbers(y, flat.shape[2])
    return errors.square().sum(dim=2) / 2, errors / rows


def _unflattened(tree: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(tree, Tensor):  # which is quicker than walking a tree of one
        return tree.view(*shape, *tree.shape[1:])
    return tree_map_only(Tensor, lambda tensor: tensor.unflatten(0, shape), tree)


def _picked(tree: Any, copies: int | slice) -> Any:
    return (
        tree[copies]
        if isinstance(tree, Tensor)
        else tree_map_only(Tensor, itemgetter(copies), tree)
    )


def _stack(starts: Sequence[Weights]) -> Weights:
    return {name: torch.cat([start[name] for start in starts]).contiguous() for name in starts[0]}


def _detached(values: Sequence[Any], copies: slice) -> list[Any]:
    return [value.detach()[copies] if isinstance(value, Tensor) else value for value in values]


def _joined(gradients: Sequence[Any]) -> Tensor | None:
    first: Tensor | None = gradients[0]
    return first if first is None or len(gradients) == 1 else torch.cat(list(gradients))
