"""The reference engine: one client at a time, with the parts really apart."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlayer.engines.backward import as_inputs, awaiting_gradient
from cutlayer.engines.interface import Correction, Start, Trained, starting_weights
from cutlayer.engines.job import Job
from cutlayer.engines.link import Link, Listener, copied
from cutlayer.engines.losses import step_losses
from cutlayer.engines.noise import StepNoise
from cutlayer.engines.optimizer import Learner
from cutlayer.engines.party import Party
from cutlayer.engines.simulation import Simulation
from cutlayer.engines.tally import Tally
from cutlayer.experiment import LinkSettings
from cutlayer.models import Holding, Weights, twin_count
from cutlayer.plan import Visit


class EagerEngine(Simulation):
    def __init__(
        self, job: Job, link: LinkSettings | None = None, listener: Listener | None = None
    ) -> None:
        super().__init__(job)
        self._link, self._listener = link or LinkSettings(), listener

    def visit(
        self, visits: Sequence[Visit], start: Start, correction: Correction | None = None
    ) -> Iterator[Trained]:
        for visit in visits:
            twins = self._twins(starting_weights(start, visit.client), {})
            results = [
                self._alone(visit.of_twin(twin), own, link, correction)
                for twin, (own, link) in enumerate(twins)
            ]
            yield _trained(visit, results)

    def interleave(
        self,
        visits: Sequence[Visit],
        front: Weights,
        server: Learner,
        server_pace: float = 1.0,
        reuse: int = 1,
    ) -> Iterator[Trained]:
        split = self._job.split
        assert split
        results: list[list[Weights]] = [[] for _ in visits]
        for twin, (start, link) in enumerate(self._twins(front, server.weights)):
            back = Party(split.back, server.at(twin), self._job.optimizer)
            fronts = [self._party(split.client, link.down(start)) for _ in visits]
            own_visits = [visit.of_twin(twin) for visit in visits]
            for step in range(max(len(visit.batches) for visit in visits)):
                for visit, client in zip(own_visits, fronts, strict=True):
                    if step < len(visit.batches):
                        self._split_step(visit, step, client, back, link, server_pace, reuse)
            for result, client in zip(results, fronts, strict=True):
                result.append(link.up(client.learner.weights))
        yield from map(_trained, visits, results)

    def _twins(self, weights: Weights, others: Weights) -> Iterator[tuple[Weights, Link]]:
        for twin in range(twin_count(weights or others)):
            link = Link(Tally() if twin else self._tally, self._link, self._listener)
            yield {name: tensor[twin] for name, tensor in weights.items()}, link

    def _batch(self, visit: Visit, step: int) -> tuple[Tensor, Tensor]:
        return self._job.federation.rows.take(self._job.stacked_rows([visit], step, 1)[0])

    def _party(self, part: Holding, weights: Weights, *correcting: Any) -> Party:
        optimizer = self._job.optimizer
        return Party(part, optimizer.start(weights, part.trainable, 0), optimizer, *correcting)

    def _alone(
        self, visit: Visit, start: Weights, link: Link, correction: Correction | None
    ) -> Weights:
        split, part = self._job.split, self._job.client_part
        client = self._party(part, link.down(part.select(start)), correction, start)
        if split is None:
            for step, lr in enumerate(visit.rates):
                x, y = self._batch(visit, step)
                (output,) = client.forward(self._job.network.reference, StepNoise(visit, step), x)
                self._from_loss(client, output, y, link)
                client.update(lr)
            return link.up(client.learner.weights)
        server = self._party(split.back, copied(split.back.select(start)), correction, start)
        for step in range(len(visit.batches)):
            self._split_step(visit, step, client, server, link)
        return link.up(client.learner.weights) | server.learner.weights

    def _split_step(
        self,
        visit: Visit,
        step: int,
        client: Party,
        server: Party,
        link: Link,
        server_pace: float = 1.0,
        reuse: int = 1,
    ) -> None:
        split = self._job.split
        assert split
        x, y = self._batch(visit, step)
        noise, lr, key = StepNoise(visit, step), visit.rates[step], (*visit.key, "gradients", step)

        def front() -> tuple[Sequence[Any], Sequence[Any]]:
            sent, kept = split.parted(client.forward(split.front, noise, x.clone()))
            return link.clip_activations(sent), kept

        sent, kept = front()
        received = link.send_activations(sent, (*visit.key, "activations", step))
        inputs, leaves = as_inputs(received, awaiting_gradient(sent))
        outputs = server.forward(split.back, noise, *inputs)
        if split.tail:
            own, own_leaves = as_inputs(copied(kept), awaiting_gradient(kept))
            returned, returned_leaves = as_inputs(
                link.send("outputs", outputs), awaiting_gradient(outputs)
            )
            (output,) = client.forward(split.tail, noise, *own, *returned)
            at_tail = self._from_loss(client, output, y, link, [*own_leaves, *returned_leaves])
            at_kept, at_returned = at_tail[: len(own_leaves)], at_tail[len(own_leaves) :]
            at_returned = link.send_loss_gradients("tail gradients", at_returned, key)
            at_cut = link.send("cut gradients", server.backward(outputs, at_returned, leaves))
        else:
            at_cut = self._from_loss(server, outputs[0], link.send("labels", y), link, leaves)
            at_kept, at_cut = [], link.send_loss_gradients("cut gradients", at_cut, key)
        server.update(lr * server_pace)

        for use in range(reuse):
            client.backward(front() if use else (sent, kept), [*at_cut, *at_kept])
            client.update(lr)

    def _from_loss(
        self,
        party: Party,
        output: Tensor,
        targets: Tensor,
        link: Link,
        inputs: Sequence[Tensor] = (),
    ) -> Sequence[Tensor | None]:
        """Backpropagate the batch's mean loss, as far as `inputs`."""
        losses = step_losses(self._job.loss, output, targets)
        link.tally.add_losses(losses.detach())
        slopes = [torch.full_like(losses, 1 / len(losses))] if losses.requires_grad else []
        return party.backward(losses, slopes, inputs)


def _trained(visit: Visit, twins: list[Weights]) -> Trained:
    stacked = {name: torch.stack([twin[name] for twin in twins])[None] for name in twins[0]}
    return Trained([visit.client], stacked)
