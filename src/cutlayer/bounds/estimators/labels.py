"""A constant, with how far it can be trusted."""

from dataclasses import dataclass
from typing import Literal

from cutlayer.bounds.arithmetic import or_infinity

Side = Literal["low", "high", "either"]


@dataclass(frozen=True)
class Constant:
    """A bound with any estimated input is an estimate."""

    value: float
    status: Literal["certified", "estimated"]
    errs: Side  # where it lies from the true value; if certified, on the safe side
    how: str


def certified(value: float, how: str, errs: Side = "high") -> Constant:
    return Constant(or_infinity(value), "certified", errs, how)


def estimated(value: float, how: str, errs: Side) -> Constant:
    return Constant(or_infinity(value), "estimated", errs, how)
