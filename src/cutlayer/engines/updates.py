"""The link's last stage: what a client does to its update before it sends it, on any engine."""

from collections.abc import Iterator, Sequence

import torch

from cutlayer import draws
from cutlayer.engines.interface import Correction, Engine, Start, Trained, starting_weights
from cutlayer.engines.link import Listener, copied
from cutlayer.engines.optimizer import Learner
from cutlayer.experiment import LinkSettings
from cutlayer.models import Weights
from cutlayer.plan import Visit


class GuardedEngine:
    """Clips the change in the client's trainable tensors as one vector, and adds noise to it."""

    def __init__(
        self,
        engine: Engine,
        names: Sequence[str],
        settings: LinkSettings,
        listener: Listener | None = None,
    ) -> None:
        self._engine, self._names, self._settings = engine, names, settings
        self._listener, self.query, self.take_tally = listener, engine.query, engine.take_tally

    def visit(
        self, visits: Sequence[Visit], start: Start, correction: Correction | None = None
    ) -> Iterator[Trained]:
        return self._guarded(self._engine.visit(visits, start, correction), visits, start)

    def interleave(
        self,
        visits: Sequence[Visit],
        front: Weights,
        server: Learner,
        server_pace: float = 1.0,
        reuse: int = 1,
    ) -> Iterator[Trained]:
        results = self._engine.interleave(visits, front, server, server_pace, reuse)
        return self._guarded(results, visits, front)

    def _guarded(
        self, results: Iterator[Trained], visits: Sequence[Visit], start: Start
    ) -> Iterator[Trained]:
        by_client = {visit.client: visit for visit in visits}
        for trained in results:
            for index, client in enumerate(trained.clients):
                weights = {name: stack[index] for name, stack in trained.weights.items()}
                if self._settings.update_clip and self._names:
                    before = starting_weights(start, client)
                    weights |= self._defended(weights, before, by_client[client])
                if self._listener:
                    self._listener("update", copied(weights))
                yield Trained([client], {name: tensor[None] for name, tensor in weights.items()})

    def _defended(self, after: Weights, before: Weights, visit: Visit) -> Weights:
        """Twins get the same noise, like every other draw."""
        most, changes = self._settings.update_clip, {n: after[n] - before[n] for n in self._names}
        squares = sum(t.reshape(len(t), -1).square().sum(dim=1) for t in changes.values())
        factors = most / torch.as_tensor(squares).sqrt().clamp(min=most)
        for name, change in changes.items():
            change.mul_(factors.view(-1, *[1] * (change.ndim - 1))).add_(before[name])
            if noise := self._settings.update_noise:
                change.add_(
                    draws.normal((*visit.key, "update", name), change[0]), alpha=noise * most
                )
        return changes
