"""This module registers sites for one run, and tracks those that are ready."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from cutlayer.config import Experiment
from cutlayer.errors import InputError, RunError
from cutlayer.models.pretrained import is_pretrained
from cutlayer.privacy.secure_sum import rules_for
from cutlayer.sites.coordinator.agreement import Agreement, common_header, described_by
from cutlayer.sites.coordinator.connections import Connections
from cutlayer.sites.coordinator.fit import misfits
from cutlayer.sites.disclosure import disclosure_of, require_encodable
from cutlayer.sites.negotiation import CONSORTIA, require_features
from cutlayer.sites.transport import Channel
from cutlayer.sites.transport.messages import (
    Columns,
    Frozen,
    Header,
    Offer,
    Ready,
    Terms,
    Welcome,
)
from cutlayer.sites.transport.wire import RefusalError

IN_A_SECURE_SERIES = "came after a series of secure runs had begun, whose sums would give it away"


@dataclass(frozen=True)
class Admission:
    """This is what one site is sent, and held to, once the run's model is built."""

    offer: Offer
    terms: Terms
    layout: str
    frozen: bytes
    frozen_digest: str | None
    most_bytes: int


def quorum_of(experiment: Experiment, sites: int, shared_among: int | None = None) -> int:
    planned = min(experiment.train.clients_per_round or sites, sites)
    quorum, privacy = experiment.sites.quorum or planned // 2 + 1, experiment.privacy
    if not privacy.secure_aggregation:
        return quorum
    return max(quorum, rules_for("update", privacy, shared_among).min_sites, privacy.colluders + 1)


class Registration:
    """Each site registers in its own thread, which waits for the main one's decisions.

    After an earlier run, only the `expected` sites are waited for, and not for so long. If the
    members are `fixed`, the run has all of those and no other.
    """

    def __init__(
        self,
        experiment: Experiment,
        welcome: Welcome,
        connections: Connections,
        expected: Collection[str] | None = None,
        fixed: Collection[str] = (),
    ) -> None:
        self._experiment, self.welcome, self._expected = experiment, welcome, expected
        self.connections, self.server, self._fixed = connections, connections.server, fixed
        self._headers: dict[str, Header] = {}
        self._columns: Columns | None = None
        self._offering: dict[str, tuple[Offer, Channel]] = {}
        self._admissions: dict[str, Admission] = {}
        self._ready: dict[str, Channel] = {}

    def gather(self, misfit: Callable[[Offer], str | None] = lambda _: None) -> Agreement:
        """Gather offers from all the sites, or from a quorum, and turn away any that do not fit."""
        self.connections.begin(self._register)
        headers = {name: self._headers[name] for name in self._gathered(self._headers)}
        columns = common_header(headers)
        require_encodable(self._experiment, is_table=bool(columns) and not self._reads_text)
        self._columns = Columns(columns=columns)
        self.connections.notify()
        offers = {name: self._offering[name][0] for name in self._gathered(self._offering, headers)}
        odd = {name: reason for name, own in offers.items() if (reason := misfit(own))}
        odd |= {
            name: IN_A_SECURE_SERIES for name in offers if self._fixed and name not in self._fixed
        }
        if fitting := {name: own for name, own in offers.items() if name not in odd}:
            odd |= misfits(fitting)
        if len(offers) - len(odd) < self._quorum():
            raise InputError(*(f"{name!r} {reason}." for name, reason in odd.items()))
        if lacking := [name for name in self._fixed if name not in offers or name in odd]:
            raise RunError(
                f"An earlier run of this series had {', '.join(lacking)}, which sums over the "
                "others would give away. Continue with --resume once all are here."
            )
        for name, reason in odd.items():
            self.turn_away(name, reason)
            del offers[name]
        return Agreement(columns=columns, offers=offers, described=described_by(self._experiment))

    def awaiting_terms(self) -> dict[str, tuple[Offer, Channel]]:
        """Return the sites that are connected and have made an offer, but are not admitted."""
        return {
            name: (offer, channel)
            for name, (offer, channel) in sorted(self._offering.copy().items())
            if name not in self._admissions and channel.is_alive()
        }

    def open(self, agreement: Agreement) -> None:
        self._columns = Columns(columns=agreement.columns)
        self.connections.begin(self._register)

    def admit(self, name: str, admission: Admission) -> None:
        self._admissions[name] = admission
        self.connections.notify()

    def turn_away(self, name: str, reason: str) -> None:
        """Refuse a site. It may offer other rows later."""
        self._admissions.pop(name, None)
        self._offering.pop(name)[1].end(RefusalError(reason))

    def present(self) -> dict[str, Channel]:
        self.server.listed()
        return {name: own for name, own in sorted(self._ready.copy().items()) if own.is_alive()}

    def all_negotiate(self) -> bool:
        """Tell whether every site that has made an offer knows of sites' later features."""
        return all(CONSORTIA in own.features for _, own in self._offering.copy().values())

    def below_quorum(self, missing: Collection[str], present: int, quorum: int) -> RunError:
        why = self.server.disconnect_reasons
        names = (f"{name} (it {why[name]})" if name in why else name for name in missing)
        return RunError(
            f"Only {present} site(s) are here, and the quorum is {quorum}. "
            f"Missing: {'; '.join(names) or 'those that have left'}."
        )

    @property
    def _reads_text(self) -> bool:
        return is_pretrained(self._experiment.model.name)

    def _quorum(self) -> int:
        return quorum_of(self._experiment, len(self.connections.members()))

    def _gathered(
        self, arrived: Collection[str], among: Collection[str] | None = None
    ) -> list[str]:
        """Wait for the sites to arrive, and list those that have."""
        members, sites = self.connections.members, self._experiment.sites
        among = among or self._expected

        def here() -> list[str]:
            return [n for n in members() if n in arrived and not self.server.ended_for_good(n)]

        def missing() -> list[str]:
            found = set(here())
            return [n for n in members() if n not in found and (among is None or n in among)]

        wanted = len(members()) if among is None else len(among)
        seconds = sites.wait if self._expected is None else sites.patience + sites.deadline
        self.connections.wait_for(missing, seconds, spare=wanted - self._quorum())
        if len(found := here()) < self._quorum():
            lacking = [name for name in members() if name not in found]
            raise self.below_quorum(lacking, len(found), self._quorum())
        return found

    def _register(self, name: str, channel: Channel) -> None:
        wait = partial(self.connections.wait_in_thread, channel=channel, register=self._register)
        require_features(channel, self.welcome)
        channel.send(self.welcome)
        channel.keep_to(self._experiment.sites.deadline)
        self._headers[name] = channel.expect(Header)
        channel.send(wait(lambda: self._columns))
        offer = channel.expect(Offer)
        is_bare = disclosure_of(self._experiment) != "own"
        if (offer.is_bare, bool(offer.from_schema)) != (is_bare, bool(self.welcome.dictionary)):
            raise RefusalError("sent another kind of offer than the settings call for")
        self._offering[name] = offer, channel
        admission: Admission = wait(lambda: self._admissions.get(name))
        if offer != admission.offer:
            raise RefusalError("has other data, or another policy, than when the run began")
        if (
            admission.terms.settled or admission.terms.continues
        ) and CONSORTIA not in channel.features:
            raise RefusalError(
                "has a cutlayer without model.start_from, or this run's defaults. Upgrade it"
            )
        channel.send(admission.terms)
        if (ready := channel.expect(Ready)).layout != admission.layout:
            raise RefusalError("has built a model with other layers than the coordinator's")
        channel.decoder.most_tensor_bytes = admission.most_bytes
        has_them = ready.frozen and ready.frozen == admission.frozen_digest
        channel.send(Frozen(), b"" if has_them else admission.frozen)
        self._ready[name] = channel
