"""What the user's deployment allows."""

import math
from dataclasses import dataclass, field

from cutlayer.costs import Speeds
from cutlayer.errors import InputError


@dataclass(frozen=True)
class Limits:
    speeds: Speeds = field(default_factory=Speeds)
    client_memory: float | None = None  # MB
    available: int | None = None  # clients at once
    keep_labels: bool = False
    train_time: float | None = None  # seconds, for the real training
    budget: float = 300.0  # seconds, for the pilots

    def __post_init__(self) -> None:
        faults = [
            f"--{name.replace('_', '-')} should be a finite number above 0, and is {value!r}."
            for name in ("client_memory", "available", "train_time", "budget")
            if (value := getattr(self, name)) is not None
            and not (isinstance(value, int | float) and 0 < value < math.inf)
        ]
        if not faults and self.available and self.available % 1:
            faults.append(f"--available should be a whole number, and is {self.available!r}.")
        if faults:
            raise InputError(*faults)
