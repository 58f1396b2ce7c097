"""The engine that stacks clients and twins on a leading axis."""

from cutlayer.engines.batched.compiler import NotStackableError
from cutlayer.engines.batched.engine import BatchedEngine

__all__ = ["BatchedEngine", "NotStackableError"]
