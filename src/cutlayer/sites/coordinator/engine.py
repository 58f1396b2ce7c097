"""This engine's clients are real sites. One thread takes them in turn, while they work at once."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from cutlayer.engines import Correction, Engine, Job, Learner, Link, Query, Start, Trained
from cutlayer.engines.engine import starting_weights
from cutlayer.engines.step import Party
from cutlayer.errors import DivergenceError, RunError
from cutlayer.models import Owner, Weights, as_one_twin, first_twin
from cutlayer.sampling import Visit
from cutlayer.sites.coordinator.serving import PrivateServing, Serving, overflow
from cutlayer.sites.negotiation import CONSORTIA, known_to
from cutlayer.sites.transport import UNASKED, Channel, SupersededError
from cutlayer.sites.transport.messages import (
    Collect,
    Finish,
    Kept,
    Message,
    Received,
    Request,
    Score,
    Scored,
    Threshold,
    Train,
    Update,
)
from cutlayer.sites.transport.wire import LostError, NotFiniteError, RefusalError, is_finite, pack
from cutlayer.tasks import Scores
from cutlayer.tasks.task import MEAN_LOSS

_ROWS_A_STEP = 32  # in scoring, for the deadline's sake


class SiteLostError(Exception):
    """This says that sites were lost. Its arguments are their names."""


class Scoring(NamedTuple):
    role: Any
    model: Weights | None  # without one, each site trains its own
    training_steps: int = 0

    def request(self, trained_in: int | None) -> Score:
        return Score(trained_in=trained_in, role=self.role, alone=self.model is None or None)

    def steps(self, rows: int) -> int:
        return self.training_steps + 1 + rows // _ROWS_A_STEP


class SitesEngine(Engine):
    name = "sites"
    may_diverge = False  # as a sweep's candidates do, which is then no fault of a site's

    def __init__(
        self, job: Job, link: Link, present: Callable[[], dict[str, Channel]], is_told_loss: bool
    ) -> None:
        super().__init__(job, link)
        self._is_told_loss = is_told_loss and not job.partition.sends_labels  # or it has it anyway
        self._present, is_private = present, bool(job.update.unit_clip)
        self.server = (PrivateServing if is_private else Serving)(job, link, self._channel_to)
        self.repeats_rounds &= not is_private  # since a site pays for each with its budget
        self._asked: dict[str, Channel] = {}
        self.trained_in: dict[str, int] = {}  # each site's last round that counted

    def visit(
        self, visits: Sequence[Visit], start: Start, correction: Correction | None = None
    ) -> Iterator[Trained]:
        if correction:
            raise RunError("A real site is sent no code. Put the correction in the client update.")
        job, servers = self._job, dict[str, Party]()
        starts = {v.client: first_twin(starting_weights(start, v.client)) for v in visits}
        self._request_training(visits, starts, alike=not callable(start))
        if job.partition.is_split:
            for name, own in starts.items():
                servers[name] = Party.of(Owner.SERVER, job.partition, own, job.update)
                servers[name].replies_first = len(visits) == 1  # or it has others to get on with
            _round_robin([self.server.serve(visit, servers[visit.client]) for visit in visits])
        for visit in visits:
            back = servers.pop(visit.client).learner.weights if servers else {}
            yield self._trained(visit, starts[visit.client], back)

    def interleave(
        self, visits: Sequence[Visit], front: Weights, server: Learner, lr_factor: float = 1.0
    ) -> Iterator[Trained]:
        job, starts = self._job, {visit.client: first_twin(front) for visit in visits}
        self._request_training(visits, starts, alike=True)
        back = Party(Owner.SERVER, job.partition.server.trainable, server.at(0), job.update)
        _round_robin(
            [self.server.serve(visit, back, lr_factor, is_shared=True) for visit in visits]
        )
        yield from (self._trained(visit, first_twin(front), {}) for visit in visits)

    def query(self, query: Query, visit: Visit, weights: Weights) -> Any:
        raise RunError("A real site answers no query. It only trains and scores.")

    def score(self, role: Any, clients: Sequence[str], weights: Weights) -> dict[str, Scores]:
        """Have the sites score their own rows. One that is away or fails has no scores."""
        return self._scores(Scoring(role, self._shared(first_twin(weights))), clients)

    def score_alone(self, steps: int) -> dict[str, Scores]:
        """Have each site train a model by itself, in about so many steps, and score that."""
        able = [name for name, own in self._present().items() if CONSORTIA in own.features]
        return self._scores(Scoring("holdout", None, steps), able)

    def shows_scores(self, name: str) -> bool:
        """Tell whether a site's scores are its own, and not a share of a sum's."""
        return True

    def _rows(self, role: str, clients: Sequence[str]) -> dict[str, int]:
        return {name: len(getattr(self._job.federation.clients[name], role)) for name in clients}

    def _scores(self, scoring: Scoring, clients: Sequence[str]) -> dict[str, Scores]:
        rows, found = self._rows(scoring.role, clients), dict.fromkeys(clients, Scores())
        wanted = [name for name in clients if rows[name]]
        for name in self._ask_all(wanted, scoring.request, scoring.model or {}):
            with suppress(SiteLostError), self._channel_to(name) as channel:
                like = known_to(channel, self._example_statistics)
                statistics = channel.expect_tensors(Scored, like, scoring.steps(rows[name]))
                try:
                    found[name] = self._job.task.from_statistics(statistics, rows[name])
                except ValueError as error:
                    raise RefusalError(f"sent scores whose {error}") from error
        return found

    @cached_property
    def _example_statistics(self) -> Weights:
        job = self._job
        scores = job.score(as_one_twin(job.network.start()), job.federation.rows, np.zeros(2, int))
        return {name: torch.zeros_like(t) for name, t in job.task.to_statistics(scores).items()}

    def collect(self, model: Weights) -> dict[str, Weights]:
        """Fetch the tensors that the sites kept, from those that can be reached."""
        like, found = {name: model[name][0] for name in self._job.local}, {}
        for name in self._ask_all(self.trained_in, lambda at: Collect(trained_in=at), {}):
            with suppress(SiteLostError), self._channel_to(name) as channel:
                found[name] = as_one_twin(channel.expect_tensors(Kept, like, 1))
        return found

    def deliver(
        self,
        model: Weights,
        names: Collection[str],
        stopped_after: int | None,
        threshold: Threshold | None,
    ) -> Iterator[str]:
        """Send the model to these sites, and yield the names of those that now have it."""
        for name in self._ask_all(
            names,
            lambda at: Finish(trained_in=at, rounds=stopped_after, threshold=threshold),
            first_twin(model),
        ):
            with suppress(SiteLostError), self._channel_to(name) as channel:
                channel.expect_tensors(Received, {}, 10)
                yield name

    def _request_training(
        self, visits: Sequence[Visit], starts: Mapping[str, Weights], alike: bool
    ) -> None:
        present, packed = self._present(), None
        for visit in visits:
            name, own = visit.client, self._job.partition.client.select(starts[visit.client])
            if name not in present:
                raise SiteLostError(name)
            request = Train(trained_in=self.trained_in.get(name), round_index=visit.round_index)
            if packed is None or not alike:
                packed = pack(own if request.trained_in is None else self._shared(own))
            self._ask(name, present[name], request, packed)
            self.link.count(down=self._shared(own))

    def _ask_all(
        self, names: Collection[str], request: Callable[[int | None], Request], tensors: Weights
    ) -> list[str]:
        """Send a request to those of these sites that are present, and return their names."""
        present = {name: channel for name, channel in self._present().items() if name in names}
        packed = pack(tensors if present else {})
        for name, channel in present.items():
            self._ask(name, channel, request(self.trained_in.get(name)), packed)
        return list(present)

    def _ask(self, name: str, channel: Channel, request: Request, packed: bytes) -> None:
        self._asked[name] = channel
        channel.task += 1
        channel.send(request, packed)

    def _trained(self, visit: Visit, start: Weights, back: Weights) -> Trained:
        partition, expected = self._job.partition, self._job.exchanged(start)
        loss = {MEAN_LOSS: torch.zeros(1, dtype=torch.float64)} if self._is_told_loss else {}
        update = self._await_training(visit, start, back, Update, expected | loss)
        if loss:
            rows = sum(map(len, visit.batches))
            self.link.stats.add_losses(update.pop(MEAN_LOSS) * rows, rows)
        self.link.count(up=update)
        weights = partition.client.select(start) | update | back  # personal tensors as they went
        return Trained([visit.client], {name: t[None, None] for name, t in weights.items()})

    def _await_training(
        self, visit: Visit, start: Weights, back: Weights, answer: type[Message], like: Weights
    ) -> Weights:
        with self._channel_to(visit.client) as channel:
            steps = 1 if self._job.partition.is_split else len(visit.batches)
            self.server.before_update(visit.client, channel, steps)
            tensors = channel.expect_tensors(answer, like, steps)
            if not all(is_finite(t) or not is_finite(start[name]) for name, t in back.items()):
                raise overflow()
        return tensors

    def _shared(self, weights: Weights) -> Weights:
        return {name: tensor for name, tensor in weights.items() if name not in self._job.local}

    @contextmanager
    def _channel_to(self, name: str) -> Iterator[Channel]:
        channel = self._asked[name]
        try:
            yield channel
        except (LostError, SupersededError) as error:
            if self.may_diverge and isinstance(error, NotFiniteError):
                raise DivergenceError(f"Training diverged: {name!r} {error}.") from error
            channel.end(error if isinstance(error, LostError) else RefusalError(UNASKED))
            raise SiteLostError(name) from error


def _round_robin(servings: list[Iterator[None]]) -> None:
    for _ in zip_longest(*servings):
        pass
