"""A site keeps each result back, and gives it only as a masked term of a secure sum."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from cutlayer.config import PrivacySettings
from cutlayer.errors import RunError
from cutlayer.models import Weights
from cutlayer.privacy.secure_sum import SumKind, rules_for
from cutlayer.sites.credentials import Credentials
from cutlayer.sites.secure.ledger import SumLedger
from cutlayer.sites.secure.protocol import ProtocolError, SiteSum
from cutlayer.sites.secure.terms import VECTOR, flattened
from cutlayer.sites.site.folder import Send
from cutlayer.sites.transport import Channel, SupersededError
from cutlayer.sites.transport.messages import (
    BeginSum,
    Masked,
    PeerKeys,
    PeerShares,
    Prepared,
    Unmask,
)
from cutlayer.sites.transport.wire import RefusalError

# It is given the members' rows and the tensors that came with the request.
Term = Callable[[Mapping[str, int], Weights], Weights]


class SumOverflowError(RunError):
    """A term does not fit the ring. The text names its tensor, and the coordinator is told it."""


@dataclass(frozen=True)
class Withheld:
    """This is a result that waits for its sums."""

    run: str
    subject: str
    rows: int  # by which the site is weighed
    terms: Mapping[SumKind, Term]
    round_number: int | None = None  # for the log


class SiteSums:
    def __init__(
        self,
        privacy: PrivacySettings,
        credentials: Credentials,
        ledger: SumLedger,
        channel: Channel,
        send: Send,
    ) -> None:
        self._privacy, self._credentials, self._ledger = privacy, credentials, ledger
        self._channel, self._send = channel, send
        self._withheld: Withheld | None = None
        self.shared_among: int | None = None  # the honest sites, if they share the noise

    def withhold(self, result: Withheld) -> None:
        self._withheld = result
        self._send(Prepared(), {}, result.round_number)

    def take_part(self, request: BeginSum, tensors: Weights) -> None:
        """Take part in a sum until it is opened or given up. A site that refuses it says why."""
        try:
            with suppress(SupersededError):
                self._take_part(request, tensors)
        except ProtocolError as error:
            raise RefusalError(str(error)) from error
        except RunError as error:
            raise SumOverflowError(str(error)) from error

    def _take_part(self, request: BeginSum, tensors: Weights) -> None:
        own, channel = self._withheld, self._channel
        asked = request.run, request.subject, request.rows.get(self._credentials.name)
        if not own or asked != (own.run, own.subject, own.rows) or request.of not in own.terms:
            raise ProtocolError("asked for a sum that this site has not prepared")
        term, number = flattened(own.terms[request.of](request.rows, tensors)), own.round_number
        rules = rules_for(request.of, self._privacy, self.shared_among)
        side = SiteSum(request, rules, self._credentials, self._ledger)
        self._send(side.advertise(), {}, number)
        self._send(side.share(channel.expect(PeerKeys)), {}, number)
        masked = side.mask(channel.expect(PeerShares), term)
        self._send(Masked(), {VECTOR: torch.from_numpy(masked)}, number)
        self._send(side.reveal(channel.expect(Unmask)), {}, number)
