"""This module gives the (ε, δ) of a run under DP-SGD, for adding or removing one unit.

It counts every planned step. A run that stops early may do so because of its rows, and a real site
takes no more steps than were planned.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cutlayer.privacy.accounting import Steps, epsilon_of, epsilon_of_runs
from cutlayer.sampling.poisson import PoissonPlan
from cutlayer.training.dp_sgd.calibration import composed, default_lr, overlaps, steps_of
from cutlayer.training.releases import Cover, Release
from cutlayer.training.trainer import Trainer

_NO_NOISE = "There is no ε: privacy.noise_multiplier is 0, so the gradients are only clipped."


def guarantee_of(trainer: Trainer, releases: Sequence[Release]) -> dict[str, Any]:
    plan, privacy = trainer.plan, trainer.experiment.privacy
    assert isinstance(plan, PoissonPlan)
    clients = [
        {"name": name, **steps_of(own)._asdict()}
        | {"epsilon": finite(epsilon_of([steps_of(own)], privacy.delta))}
        for name, own in plan.mechanisms.items()
    ]
    shared = overlaps(trainer.experiment, trainer.job)
    epsilon = composed(plan.mechanisms, [[n] for n in plan.mechanisms] + shared, privacy.delta)
    exposed = [one.what for one in releases if one.cover is Cover.EXPOSED]
    honest = next(iter(plan.mechanisms.values())).shared_among
    found = {
        "unit": privacy.unit,
        "epsilon": finite(epsilon),
        "delta": privacy.delta,
        "epsilon_coordinator": None if exposed else finite(epsilon),
        "clients": clients,
        "overlaps": shared,
        "honest_sites": honest,
        "default_lr": default_lr(trainer.experiment, trainer.job, plan.mechanisms),
    }
    if accounts := trainer.job.inherited.accounts:
        found["earlier"] = list(accounts)
    if not math.isfinite(epsilon):
        return found | {"reason": _NO_NOISE}
    against = "against the coordinator and anyone who sees the model"
    if exposed:
        against = f"against anyone who sees the model, but not against whoever gets {exposed[0]}"
    elif honest:
        against += f", while at least {honest} of the sites in each sum keep their noise secret"
    where = f"each {privacy.unit} as being at one site"
    if shared:
        where = "composes over the sites that share a group"
    reason = (
        f"For one {privacy.unit} of the training data, ε = {rounded_up(epsilon)} at δ = "
        f"{privacy.delta:g}, {against}. It takes {public_in(releases)} as public, and {where}. "
        "Held-out rows and their scores are outside it."
    )
    train = trainer.experiment.train
    if train.output == "best" or train.patience:
        reason += " The model was chosen by the validation rows, so it gives those no guarantee."
    return found | {"reason": reason}


def public_in(releases: Sequence[Release]) -> str:
    return " and ".join(one.what for one in releases if one.cover is Cover.PUBLIC)


def finite(epsilon: float) -> float | None:
    return epsilon if math.isfinite(epsilon) else None


def rounded_up(epsilon: float) -> str:
    """Show an ε in three digits, and never below its value.

    >>> rounded_up(0.99912), rounded_up(3.0), rounded_up(1234.5)
    ('1', '3', '1240')
    """
    if epsilon <= 0:
        return "0"
    unit = 10.0 ** (math.floor(math.log10(epsilon)) - 2)
    return f"{math.ceil(epsilon / unit - 1e-9) * unit:g}"


def with_earlier_runs(
    found: Mapping[str, Any], accounts: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Count the runs whose model this one starts from, as any of its rows may have been theirs."""
    own = found["epsilon"]
    total = {**found, "earlier": list(accounts), "epsilon_alone": own}
    if own is None:
        return total
    epsilon = None if found["unit"] == "client" else composition([total], "")["epsilon"]
    if epsilon is None:
        reason = (
            "There is no ε: the run starts from a model whose training has none that composes "
            f"with it. Only for a {found['unit']} that no earlier run had does this one's hold: "
            f"{found['reason']}"
        )
        return total | {"epsilon": None, "epsilon_coordinator": None, "reason": reason}
    runs = [*accounts, found]
    delta, hides = min(r["delta"] for r in runs), all(r["epsilon_coordinator"] for r in runs)
    reason = (
        f"With the {len(accounts)} earlier run(s) that the model starts from, ε = "
        f"{rounded_up(epsilon)} at δ = {delta:g} against anyone who sees the model. "
        f"This run alone: {found['reason']}"
    )
    total |= {"epsilon": epsilon, "epsilon_coordinator": epsilon if hides else None}
    return total | {"delta": delta, "reason": reason}


def composition(runs: Sequence[Mapping[str, Any] | None], what: str) -> dict[str, Any]:
    """Compose runs on the same rows, from the `privacy` of each. None is a run without one."""
    # Runs may share their earlier ones. One folder's name may have been used for several in turn.
    chains = (run.get("earlier", ()) for run in runs if run)
    earlier = {(at, own["run"]): own for chain in chains for at, own in enumerate(chain)}
    runs = [*earlier.values(), *runs]
    known = [run for run in runs if run and run.get("unit") in ("row", "group")]
    units, delta = {run["unit"] for run in known}, min(run["delta"] for run in known)
    found = {"unit": min(units), "epsilon": None, "delta": delta, "runs": len(runs)}
    if len(units) > 1:
        return found | {"reason": f"{what} protect different units, so together they have no ε."}
    if len(known) < len(runs) or (epsilon := _epsilon_of_all(known, delta)) is None:
        reason = f"{what} have no ε together, as some train on the rows with no noise."
        return found | {"reason": reason}
    reason = (
        f"{what} all train on the same rows. Whoever sees them all, or a choice among them, has "
        f"ε = {rounded_up(epsilon)} at δ = {delta:g}, for a {min(units)} that none holds out."
    )
    return found | {"epsilon": epsilon, "reason": reason}


def _epsilon_of_all(runs: Sequence[Mapping[str, Any]], delta: float) -> float | None:
    """Bound the ε at whichever client each run puts a unit."""
    choices: list[list[Steps]] = []
    for run in runs:
        each = [Steps(*(client[key] for key in Steps._fields)) for client in run["clients"]]
        choices += [each] * max(map(len, run["overlaps"]), default=1)
    if any(not steps.noise_multiplier for each in choices for steps in each):
        return None
    if all(len(set(each)) == 1 for each in choices):
        return finite(epsilon_of((each[0] for each in choices), delta))
    return finite(epsilon_of_runs(choices, delta))
