"""What a simulating engine works on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cutlayer.data import Federation
from cutlayer.draws import Indices
from cutlayer.engines.optimizer import Optimizer
from cutlayer.models import Network, Part, Split
from cutlayer.plan import Visit


@dataclass(frozen=True)
class Job:
    network: Network
    split: Split | None  # None when clients run the whole model
    federation: Federation
    optimizer: Optimizer
    loss: str
    pooled: bool = False  # one client holds every row, and nothing crosses a link

    @property
    def client_part(self) -> Part:
        return self.split.front if self.split else self.network.reference

    def rows(self, visit: Visit, step: int) -> Indices:
        own = self._pool if self.pooled else self.federation.clients[visit.client].train
        return own[visit.batches[step]]

    @cached_property
    def _pool(self) -> Indices:
        return np.sort(np.concatenate([c.train for c in self.federation.clients.values()]))
