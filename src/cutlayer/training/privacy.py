"""The client-level (ε, δ) that noise on the updates gives, or why it gives none.

Two federations are neighbours if one client's rows are replaced by as many others. That moves the
client's clipped update by at most twice the clip.
"""

from collections import Counter
from typing import Any

from cutlayer.errors import require_extra
from cutlayer.methods.aggregation import coefficients, shares
from cutlayer.training.setup import Setup
from cutlayer.user_code import file_in


def require_accountant(setup: Setup) -> None:
    if setup.experiment.link.update_noise and not _obstacle(setup):
        require_extra("privacy", "dp_accounting")


def privacy_of(setup: Setup) -> dict[str, Any] | None:
    """None for a run without noise on its updates."""
    link = setup.experiment.link
    if not link.update_noise:
        return None
    found = {"epsilon": None, "epsilon_coordinator": None, "delta": link.delta}
    if reason := _obstacle(setup):
        return found | {"reason": f"There is no ε: {reason}"}
    alone, in_the_sum = _exposures(setup)
    epsilon = _composed(in_the_sum, link.update_noise, link.delta)
    if sampled := _is_amplified(setup):
        epsilon = min(epsilon, _amplified(setup))
    coordinator = _composed(alone, link.update_noise, link.delta)
    public = "the clients' row counts" + " and the agreed scaling" * _is_scaled(setup)
    reason = (
        f"For one client's whole data, ε = {coordinator:.3g} against the coordinator, and "
        f"ε = {epsilon:.3g} against anyone who sees only the models"
        f"{' and not who took part' * sampled}, at δ = {link.delta:g}. It takes {public} as "
        "public, and does not cover the losses and scores that are reported."
    )
    return found | {"epsilon": epsilon, "epsilon_coordinator": coordinator, "reason": reason}


def epsilon_after(setup: Setup, updates: int) -> float | None:
    """Against the coordinator, for a client that has sent so many. None where it would not hold."""
    link = setup.experiment.link
    if not link.update_noise or _obstacle(setup):
        return None
    return _composed(updates, link.update_noise, link.delta) if updates else 0.0


def _obstacle(setup: Setup) -> str | None:
    job, method, name = setup.job, setup.method, setup.experiment.method.name
    if job.split and not setup.experiment.link.activation_noise:
        return "activations cross the cut unprotected, and the server's half learns from them."
    if job.split:
        return (
            "the server's half learns from every batch that crosses the cut, and noise on "
            "single rows there does not bound what a whole client reveals."
        )
    if file_in(name):
        return "cutlayer cannot tell what a method of your own asks of the clients."
    if not method.aggregates:
        return f"under {name} no coordinator averages the updates."
    if job.network.inventory.buffers:
        return (
            "batch-norm statistics, or other buffers, come from the data and are sent with no "
            "noise. Use a model with group or layer norm."
        )
    if setup.context.adaptive_rule:
        return 'adaptive weights follow the data. Use method.weighting = "equal" or "size".'
    if method.reads_every_row:
        return f"under {name} the clients send more than their updates, with no noise."
    if setup.conductor and not setup.conductor.kept_to_the_plan:
        return (
            "rounds were redone, resumed or short of a site, so the plan does not say what was "
            "sent. Each site works out its own from its log."
        )
    return None


def _is_scaled(setup: Setup) -> bool:
    return bool(setup.job.federation.encoding or setup.job.federation.scaling)


def _exposures(setup: Setup) -> tuple[float, float]:
    """For the most exposed client, Σ over its rounds of its part of the noise's variance.

    That part is 1 for the coordinator, which sees each update, and a²/Σa² in the average.
    """
    visits, parts = Counter[str](), dict.fromkeys(setup.context.sizes, 0.0)
    for index in range(setup.experiment.train.rounds):
        weights = coefficients(setup.plan.clients(index), setup.context)
        variance = sum(weight**2 for weight in weights.values())
        visits.update(weights.keys())
        for client, weight in weights.items():
            parts[client] += weight**2 / variance
    return max(visits.values()), max(parts.values())


def _composed(exposure: float, noise: float, delta: float) -> float:
    """Gaussian mechanisms compose into one, whose ε is known exactly."""
    import dp_accounting

    return float(dp_accounting.get_epsilon_gaussian(noise / (2 * exposure**0.5), delta))


def _is_amplified(setup: Setup) -> bool:
    """The theorem needs an even draw of clients who all weigh the same."""
    train, clients = setup.experiment.train, list(setup.context.sizes)
    alike = len(set(shares(clients, setup.context).values())) == 1
    return alike and train.sampling == "uniform" and train.clients_per_round != len(clients)


def _amplified(setup: Setup) -> float:
    import dp_accounting as dp

    train, link = setup.experiment.train, setup.experiment.link
    clients, active = len(setup.context.sizes), train.clients_per_round or 1
    one_round = dp.GaussianDpEvent(link.update_noise * active**0.5 / 2)
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    accountant.compose(
        dp.SampledWithoutReplacementDpEvent(clients, active, one_round), train.rounds
    )
    return float(accountant.get_epsilon(link.delta))
