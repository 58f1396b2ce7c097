"""What `run`, and every function that takes its options, can be given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from torch import nn

from cutlayer.api.folders import Location
from cutlayer.data import Data
from cutlayer.errors import InputError

_MOST_WORKERS = 1024


@dataclass(frozen=True)
class Options:
    model: nn.Module | None = None
    data: Data | Mapping[str, Data] | None = None
    test: Data | None = None
    overrides: Mapping[str, Any] | None = None
    out: Location | None = None
    resume: bool = False
    report: bool = True
    progress: bool = True
    workers: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.resume and self.out is None:
            raise InputError("--resume needs --out, the folder of the run to continue.")
        if self.workers is not None and self.workers not in range(1, _MOST_WORKERS + 1):
            raise InputError(
                f"--workers: should be from 1 to {_MOST_WORKERS:,}, and is {self.workers!r}."
            )


class RunOptions(TypedDict, total=False):
    """The same, as keyword arguments."""

    model: nn.Module | None
    data: Data | Mapping[str, Data] | None
    test: Data | None
    overrides: Mapping[str, Any] | None
    out: Location | None
    resume: bool
    report: bool
    progress: bool
    workers: int | None
    ray: str | None
