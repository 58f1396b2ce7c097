"""How long a round takes, given what its steps compute and send."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlayer.errors import InputError


@dataclass(frozen=True)
class Speeds:
    """Every client has a machine and a link of its own. All share one server."""

    bandwidth: float = 100.0  # Mbit/s, each way
    latency: float = 20.0  # ms, there and back
    client_speed: float = 50.0  # GFLOP/s
    server_speed: float = 1000.0

    def __post_init__(self) -> None:
        faults = [
            f"--{name.replace('_', '-')} should be a finite number above 0, and is {value}."
            for name, value in vars(self).items()
            if not (0 < value < math.inf or (name, value) == ("latency", 0))
        ]
        if faults:
            raise InputError(*faults)

    def one_way(self, size: int) -> float:
        """The seconds until a message of so many bytes has arrived."""
        return self.latency / 2000 + size * 8 / (self.bandwidth * 1e6)


class Step(NamedTuple):
    """One step's work, in floating-point operations, and its messages, in bytes."""

    before: int = 0  # the client's, until its first message
    server: int = 0
    tail: int = 0
    after: int = 0  # the client's, once it has its last reply
    trips: tuple[tuple[int, int], ...] = ()  # up and down: none if uncut, two if U-shaped


def seconds_side_by_side(
    visits: Sequence[Sequence[Step]], weights: int, speeds: Speeds, one_server_half: bool
) -> float:
    """Until the last of these clients has handed back its `weights`, so many bytes.

    The server takes them in turn at each step. If it has only one half for them all, then that
    half can serve nobody else while a U-shaped step is away at a client's tail.
    """
    client, server = speeds.client_speed * 1e9, speeds.server_speed * 1e9
    ready, free = [speeds.one_way(weights)] * len(visits), 0.0
    for index in range(max(map(len, visits))):
        for at, steps in enumerate(visits):
            if index >= len(steps):
                continue
            step = steps[index]
            ready[at] += step.before / client
            if step.trips:
                first, *middle, last = (speeds.one_way(s) for trip in step.trips for s in trip)
                away = sum(middle) + step.tail / client
                begins = max(ready[at] + first, free) + step.server / server
                free, ready[at] = begins + away * one_server_half, begins + away + last
            ready[at] += step.after / client
    return max(ready) + speeds.one_way(weights)
