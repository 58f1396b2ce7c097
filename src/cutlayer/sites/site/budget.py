"""This module holds all the runs in a site's ledger to its policy's `max_epsilon`."""

from collections.abc import Sequence

from cutlayer.privacy.accounting import Steps, epsilon_of
from cutlayer.sites.policy import Policy, PolicyError
from cutlayer.sites.site.ledger import Entry
from cutlayer.training.dp_sgd.guarantee import rounded_up

ROUNDING = 1e-6  # by which two machines' accountants may differ


def require_within_budget(policy: Policy, spent: Sequence[Entry], unit: str, more: Steps) -> None:
    """Refuse `more` steps unless they and the ledger's stay within the limit, at the site's δ."""
    if policy.max_epsilon is None:
        return
    rule = f"This site's policy has max_epsilon = {policy.max_epsilon:g}"
    if others := sorted({entry.unit for entry in spent} - {unit}):
        raise PolicyError(
            f"{rule}, and its ledger counts for a {others[0]}, which does not add up with this "
            f"run's ε for a {unit}."
        )
    epsilon = epsilon_of([*(entry.spent for entry in spent), more], policy.delta)
    if epsilon > policy.max_epsilon * (1 + ROUNDING):
        total = f"ε = {rounded_up(epsilon)} at δ = {policy.delta:g}"
        raise PolicyError(f"{rule}, and this run would bring it to {total}.")
