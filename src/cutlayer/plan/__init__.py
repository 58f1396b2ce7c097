"""What happens in each round, decided apart from computing it."""

from cutlayer.plan.rounds import POOLED, Plan, Swap, Visit, step_size

__all__ = ["POOLED", "Plan", "Swap", "Visit", "step_size"]
