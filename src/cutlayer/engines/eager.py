"""The reference engine: one client at a time, with the halves really apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutlayer.engines.backward import as_inputs, awaiting_gradient, gradients_of
from cutlayer.engines.interface import Correction, Start, Trained, starting_weights
from cutlayer.engines.link import Link, Tally, copied
from cutlayer.engines.losses import row_losses
from cutlayer.engines.noise import StepNoise
from cutlayer.engines.optimizer import Learner, Optimizer
from cutlayer.engines.simulation import Simulation
from cutlayer.models import Part, Weights
from cutlayer.plan import Visit


@dataclass
class _Party:
    """A client or a server, training its own part."""

    part: Part
    learner: Learner
    optimizer: Optimizer
    correction: Correction | None = None
    start: Weights | None = None

    def forward(self, noise: StepNoise, *inputs: Any) -> tuple[Any, ...]:
        weights = self.learner.weights
        self._leaves = {
            name: weights[name].detach().requires_grad_() for name in self.part.trainable
        }
        return self.part(weights | self._leaves, noise, *inputs)

    def update(
        self,
        outputs: Any,
        slopes: Sequence[Tensor | None],
        lr: float,
        inputs: Sequence[Tensor] = (),
    ) -> Sequence[Tensor | None]:
        """Returns the gradients of `inputs`, taken before the update."""
        found = gradients_of(outputs, slopes, [*inputs, *self._leaves.values()])
        named = zip(self._leaves, found[len(inputs) :], strict=True)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        if self.correction and self.start:
            for name, gradient in gradients.items():
                weight = self.learner.weights[name]
                gradients[name] = self.correction(gradient, weight, self.start[name])
        self.optimizer.step(self.learner, gradients, lr)
        return found[: len(inputs)]


class EagerEngine(Simulation):
    def visit(
        self, visits: Sequence[Visit], start: Start, correction: Correction | None = None
    ) -> Iterator[Trained]:
        for visit in visits:
            twins = self._twins(starting_weights(start, visit.client))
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
            back = _Party(split.back, server.at(twin), self._job.optimizer)
            fronts = [self._party(split.front, link.down(start)) for _ in visits]
            own_visits = [visit.of_twin(twin) for visit in visits]
            for step in range(max(len(visit.batches) for visit in visits)):
                for visit, client in zip(own_visits, fronts, strict=True):
                    if step < len(visit.batches):
                        self._split_step(visit, step, client, back, link, server_pace, reuse)
            for result, client in zip(results, fronts, strict=True):
                result.append(link.up(client.learner.weights))
        yield from map(_trained, visits, results)

    def _twins(self, weights: Weights, *others: Weights) -> Iterator[tuple[Weights, Link]]:
        count = len(next(tensor for group in (weights, *others) for tensor in group.values()))
        for twin in range(count):
            link = Link(Tally() if twin else self._tally)
            yield {name: tensor[twin] for name, tensor in weights.items()}, link

    def _batch(self, visit: Visit, step: int) -> tuple[Tensor, Tensor]:
        return self._job.federation.rows.take(self._job.stacked_rows([visit], step, 1)[0])

    def _party(self, part: Part, weights: Weights, *correcting: Any) -> _Party:
        optimizer = self._job.optimizer
        return _Party(part, optimizer.start(weights, part.trainable, 0), optimizer, *correcting)

    def _alone(
        self, visit: Visit, start: Weights, link: Link, correction: Correction | None
    ) -> Weights:
        split, part = self._job.split, self._job.client_part
        client = self._party(part, link.down(part.select(start)), correction, start)
        if split is None:
            for step, lr in enumerate(visit.rates):
                x, y = self._batch(visit, step)
                (output,) = client.forward(StepNoise(visit, step), x)
                self._descend(client, output, y, lr, link.tally)
            return link.up(client.learner.weights)
        server = self._party(split.back, copied(split.back.select(start)), correction, start)
        for step in range(len(visit.batches)):
            self._split_step(visit, step, client, server, link)
        return link.up(client.learner.weights) | server.learner.weights

    def _split_step(
        self,
        visit: Visit,
        step: int,
        client: _Party,
        server: _Party,
        link: Link,
        server_pace: float = 1.0,
        reuse: int = 1,
    ) -> None:
        x, y = self._batch(visit, step)
        noise, lr = StepNoise(visit, step), visit.rates[step]
        activations = client.forward(noise, x.clone())

        received, labels = link.up((activations, y))
        inputs, leaves = as_inputs(received, awaiting_gradient(activations))
        (output,) = server.forward(noise, *inputs)
        at_cut = self._descend(server, output, labels, lr * server_pace, link.tally, leaves)

        slopes = link.down(at_cut)
        client.update(activations, slopes, lr)
        for _ in range(reuse - 1):
            client.update(client.forward(noise, x.clone()), slopes, lr)

    def _descend(
        self,
        party: _Party,
        output: Tensor,
        targets: Tensor,
        lr: float,
        tally: Tally,
        inputs: Sequence[Tensor] = (),
    ) -> Sequence[Tensor | None]:
        losses = row_losses(self._job.loss, output, targets)
        tally.add_losses(losses.detach())
        return party.update(losses, [torch.full_like(losses, 1 / len(losses))], lr, inputs)


def _trained(visit: Visit, twins: list[Weights]) -> Trained:
    stacked = {name: torch.stack([twin[name] for twin in twins])[None] for name in twins[0]}
    return Trained([visit.client], stacked)
