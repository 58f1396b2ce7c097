"""How far a run's model depends on any one training row, and the bounds on that."""

from cutlayer.stability.bounding import Bounding
from cutlayer.stability.measurement import Measurement
from cutlayer.stability.statistics import mean_interval, pooled

__all__ = ["Bounding", "Measurement", "mean_interval", "pooled"]
