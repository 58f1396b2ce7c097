"""Which engine runs a job."""

from dataclasses import dataclass

from cutlayer.engines.batched import BatchedEngine, NotStackableError
from cutlayer.engines.eager import EagerEngine
from cutlayer.engines.interface import Engine
from cutlayer.engines.job import Job
from cutlayer.errors import InputError


@dataclass(frozen=True)
class Choice:
    name: str
    engine: Engine
    fallback: str | None = None  # why "auto" did not give the batched engine


def choose_engine(wanted: str, job: Job) -> Choice:
    """Never by timing: the engines round differently, and a file must always give one result."""
    if wanted == "eager":
        return Choice("eager", EagerEngine(job))
    try:
        return Choice("batched", BatchedEngine(job))
    except NotStackableError as reason:
        if wanted == "batched":
            raise InputError(
                f'train.engine: "batched" cannot run this model, as {reason}. Use "auto".'
            ) from reason
        return Choice("eager", EagerEngine(job), str(reason))
