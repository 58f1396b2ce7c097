"""The engine that stacks clients and twins on a leading axis."""

from cutlayer.engines.batched.engine import BatchedEngine
from cutlayer.engines.batched.program import NotStackableError

__all__ = ["BatchedEngine", "NotStackableError"]
