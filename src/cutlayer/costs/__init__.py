"""What a round costs at each cut, worked out without training."""

from cutlayer.costs.rounds import RoundCost, cut_costs, round_cost
from cutlayer.costs.timing import Speeds

__all__ = ["RoundCost", "Speeds", "cut_costs", "round_cost"]
