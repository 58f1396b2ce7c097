"""This module enters one run's releases in a site's ledger, and keeps DP-SGD within its target."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from cutlayer.config import Experiment
from cutlayer.engines import Job
from cutlayer.errors import InputError
from cutlayer.methods import Method
from cutlayer.privacy.accounting import Steps, epsilon_of
from cutlayer.sampling import Visit
from cutlayer.sampling.poisson import Mechanism, PoissonPlan
from cutlayer.sites.policy import Policy
from cutlayer.sites.site.budget import ROUNDING, require_within_budget
from cutlayer.sites.site.ledger import Entry, Ledger
from cutlayer.sites.transport.messages import PrivateTerms
from cutlayer.sites.transport.wire import RefusalError
from cutlayer.training import Trainer
from cutlayer.training.dp_sgd.calibration import shares_noise
from cutlayer.training.epsilon import epsilon_after, update_steps


class Spending:
    """A run with no ε has nothing to enter."""

    def before_update(self, visit: Visit) -> None:
        """Note that an update is about to leave."""

    def privacy(self, updates_logged: int) -> dict[str, Any] | None:
        """Return the `privacy` of the site's summary."""
        return None


class UpdateSpending(Spending):
    """This counts the updates that leave with `link.update_noise`."""

    def __init__(self, ledger: Ledger, run: str, trainer: Trainer) -> None:
        self._ledger, self._run, self._trainer = ledger, run, trainer
        self._link = trainer.experiment.link

    def before_update(self, visit: Visit) -> None:
        spent = update_steps(self._link, 1)
        self._ledger.record(self._run, visit.round_index + 1, "client", spent, True)

    def privacy(self, updates_logged: int) -> dict[str, Any]:
        totals = self._ledger.totals(self._run, "client", self._link.delta)
        # A run may have begun under the first release, which had the log and no ledger.
        updates = max(totals["steps"], updates_logged)
        epsilon = epsilon_after(self._trainer, updates)
        return totals | {"epsilon": epsilon, "epsilon_coordinator": epsilon, "steps": updates}


class UnrecordedSpending(Spending):
    """This counts from the log alone, where the first release ran and no ledger can be written."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def privacy(self, updates_logged: int) -> dict[str, Any]:
        epsilon = epsilon_after(self._trainer, updates_logged)
        return {"epsilon_coordinator": epsilon, "delta": self._trainer.experiment.link.delta}


def update_spending(
    ledger: Ledger, run: str, trainer: Trainer, note: Callable[[str], None]
) -> Spending:
    if not find_spec("dp_accounting") or epsilon_after(trainer, 0) is None:
        return Spending()
    try:
        ledger.require_usable()
    except InputError as error:
        note(f"Warning: {error} This run's ε is counted from its own folder alone.")
        return UnrecordedSpending(trainer)
    return UpdateSpending(ledger, run, trainer)


class PrivateSpending(Spending):
    """This holds a site to the planned steps of DP-SGD, once it has checked that they are safe."""

    def __init__(self, ledger: Ledger, run: str, trainer: Trainer, policy: Policy) -> None:
        assert isinstance(trainer.plan, PoissonPlan)
        (self._mechanism,) = trainer.plan.mechanisms.values()
        self._ledger, self.run, self._privacy = ledger, run, trainer.experiment.privacy
        self._is_split = trainer.job.partition.is_split
        self._policy, self._others = policy, -1  # the entries of other runs, when last checked
        self._require_within_target()
        self._steps_left_in_budget()

    def spend(self, visit: Visit) -> bool:
        """Enter a visit's steps in the ledger, unless they would pass the plan."""
        with self._ledger.locked():
            if len(visit.batches) > self._steps_left_in_budget():
                return False
            number, spent = visit.round_index + 1, self._steps(len(visit.batches))
            self._ledger.record(self.run, number, self._privacy.unit, spent, not self._is_split)
        return True

    def require_new(self, visit: Visit) -> None:
        """Refuse to redraw a share of the noise. The others' would cancel between the two sums."""
        number = visit.round_index + 1
        if self._mechanism.shared_among and any(own.round == number for own in self._entries()):
            raise InputError(
                f"This site lacks the update that it made in round {number}, and "
                "under shared noise a second would give it away. Join with the --out that it had."
            )

    def privacy(self, updates_logged: int) -> dict[str, Any]:
        own, totals = self._mechanism, self._ledger.totals
        found = totals(self.run, self._privacy.unit, self._privacy.delta)
        found |= {"sample_rate": own.sample_rate, "noise_multiplier": own.noise_multiplier}
        return found | {"honest_sites": own.shared_among}

    def _require_within_target(self) -> None:
        privacy, noise, spent = self._privacy, self._mechanism.noise_multiplier, self._spent()
        if privacy.epsilon is None:
            if noise != privacy.noise_multiplier:
                raise RefusalError("chose another noise multiplier than its settings give")
            return
        epsilon = epsilon_of([*spent, self._steps(self._steps_left(spent))], privacy.delta)
        if epsilon > privacy.epsilon * (1 + ROUNDING):
            raise RefusalError(
                f"planned steps that would bring this site to ε = {epsilon:.3g}, past the target "
                f"of {privacy.epsilon:g}"
            )

    def _steps_left_in_budget(self) -> int:
        """Check the policy again whenever another run has spent some of its ε meanwhile."""
        entries = self._ledger.entries()
        own = [entry.spent for entry in entries if entry.run == self.run]
        left = self._steps_left(own)
        if (others := len(entries) - len(own)) != self._others:
            require_within_budget(self._policy, entries, self._privacy.unit, self._steps(left))
            self._others = others
        return left

    def _entries(self) -> list[Entry]:
        return [entry for entry in self._ledger.entries() if entry.run == self.run]

    def _spent(self) -> list[Steps]:
        return [entry.spent for entry in self._entries()]

    def _steps_left(self, spent: list[Steps]) -> int:
        return max(0, self._mechanism.steps - sum(own.steps for own in spent))

    def _steps(self, count: int) -> Steps:
        return Steps(self._mechanism.sample_rate, self._mechanism.noise_multiplier, count)


def mechanism_of(
    terms: PrivateTerms, method: Method, experiment: Experiment, job: Job
) -> Mechanism:
    honest = terms.shared_among
    if bool(honest) != shares_noise(method, experiment, job) or (
        honest and experiment.privacy.honest_sites not in (None, honest)
    ):
        raise RefusalError("shared the noise otherwise than its settings allow")
    if terms.repeats > sum(job.federation.sizes.values()):
        raise RefusalError("planned more steps for an epoch than there are rows")
    return Mechanism(**terms.model_dump(exclude={"lr"}))
