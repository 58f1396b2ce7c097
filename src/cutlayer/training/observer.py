"""Who is told how a run is going."""

from typing import Any


class Observer:
    """This one is silent."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def began(self, title: str, done: int, rounds: int) -> None:
        """Training starts, with `done` rounds behind it if it was resumed."""

    def advanced(self, metrics: dict[str, Any]) -> None:
        """A round has finished, with this line of `metrics.jsonl`."""

    def counted(self, work: str, done: int, total: int) -> None:
        """Some work that follows the training has got this far."""
