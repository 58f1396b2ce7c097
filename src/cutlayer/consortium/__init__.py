"""Whether training together is worth it: each site alone, together, pooled and left out."""

from cutlayer.consortium.comparison import Comparison

__all__ = ["Comparison"]
