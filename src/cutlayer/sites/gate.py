"""The coordinator's port. It lets in each listed site, once."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc
from cryptography import x509

from cutlayer.errors import InputError
from cutlayer.sites.addresses import Address
from cutlayer.sites.channel import CALL, GRPC_OPTIONS, SERVICE, UNASKED, Channel, SupersededError
from cutlayer.sites.credentials import Credentials, fingerprint_of, name_in
from cutlayer.sites.journal import Journal
from cutlayer.sites.messages import Stop
from cutlayer.sites.wire import LostError, RefusalError

_MOST_WAITING, _MOST_CALLS, _SECONDS_TO_SAY_WHY = 4, 2100, 2
_REVOKED = "has a certificate that was revoked"


class Gate:
    """`greet` is called for each site that comes in, in a thread of its own."""

    def __init__(
        self,
        credentials: Credentials,
        address: Address,
        deadline: float,
        journal: Journal,
        greet: Callable[[str, Channel], None],
    ) -> None:
        self._credentials, self._address, self._deadline = credentials, address, deadline
        self._journal, self._greet = journal, greet
        self._listed, self._lock = credentials.sites(), threading.RLock()
        self._inside: dict[str, tuple[Channel, str]] = {}  # with its certificate's fingerprint
        self._server: grpc.Server | None = None
        self._farewell: Stop | None = None
        self.last_words: dict[str, str] = {}  # why each site was last lost

    def open(self) -> None:
        if self._server:
            return
        calls: Any = {CALL: grpc.stream_stream_rpc_method_handler(self._connect)}
        server = grpc.server(
            ThreadPoolExecutor(_MOST_CALLS),
            [grpc.method_handlers_generic_handler(SERVICE, calls)],
            options=[*GRPC_OPTIONS, ("grpc.so_reuseport", 0)],  # or two could share the port
            maximum_concurrent_rpcs=_MOST_CALLS,
        )
        own = self._credentials
        tls = grpc.ssl_server_credentials([(own.key, own.certificate)], own.trusted, True)
        try:
            port = server.add_secure_port(str(self._address), tls)
        except RuntimeError as error:
            raise InputError(
                f"--listen: cannot listen on {self._address}. "
                "The port may be in use, or the address not this machine's."
            ) from error
        server.start()
        self._server, local = server, ", for this machine only" * self._address.is_loopback
        self._journal.say(f"Listening on {self._address._replace(port=port)}{local}.")

    def close(self, reason: str, final: bool) -> None:
        with self._lock:
            self._farewell = Stop(reason=reason[:2000], final=final)
            for channel, _ in self._inside.values():
                channel.end(LostError(reason))
        if self._server:
            self._server.stop(_SECONDS_TO_SAY_WHY).wait()

    def listed(self) -> list[str]:
        """As the credentials now stand. A site that has been revoked is turned out."""
        with self._lock:
            with suppress(InputError):  # the file is being copied over
                self._listed = self._credentials.sites()
            for name, (channel, fingerprint) in self._inside.items():
                if self._listed.get(name) != fingerprint:
                    channel.end(RefusalError(_REVOKED))
            return list(self._listed)

    def _connect(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        proven: Any = context.auth_context()
        certificate = x509.load_pem_x509_certificate(proven["x509_pem_cert"][0])
        name, origin = name_in(certificate), context.peer().partition(":")[2]

        def ended(error: LostError) -> None:
            if not self._farewell:
                verb = "Refused" if error.final or not admitted else "Lost"
                self._journal.say(f"{verb} {name!r} at {origin}: it {error}.")
            if admitted:
                self.last_words[name] = str(error)
            why = Stop(reason=f"this site {error}"[:2000], final=error.final)
            channel.send(self._farewell or why)
            # A frozen site takes nothing in, and would hold the call for ever.
            cancel = threading.Timer(_SECONDS_TO_SAY_WHY, context.cancel)
            cancel.daemon = True
            cancel.start()

        channel, admitted = Channel(self._deadline, _MOST_WAITING, ended), False
        if refusal := self._admit(name, fingerprint_of(certificate), channel):
            channel.end(refusal)
        else:
            admitted = True
            for work, given in (
                (channel.listen, [_until_broken(incoming)]),
                (self._meet, [name, channel]),
            ):
                threading.Thread(target=work, args=given, daemon=True).start()
        return channel.outgoing()

    def _admit(self, name: str, fingerprint: str, channel: Channel) -> LostError | None:
        with self._lock:
            self.listed()
            if self._farewell:
                return LostError("came as the coordinator stopped")
            if self._listed.get(name) != fingerprint:
                return RefusalError(_REVOKED)
            if name in self._inside and self._inside[name][0].is_alive():
                return LostError("is connected already")
            self._inside[name] = channel, fingerprint
            return None

    def _meet(self, name: str, channel: Channel) -> None:
        try:
            self._greet(name, channel)
        except SupersededError:
            channel.end(RefusalError(UNASKED))
        except LostError as error:
            channel.end(error)


def _until_broken(incoming: Iterator[bytes]) -> Iterator[bytes]:
    with suppress(grpc.RpcError):
        yield from incoming
