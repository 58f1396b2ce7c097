"""This module has the coordinator's log and its gRPC server, which admits each listed site once."""

import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509

from cutlayer.errors import InputError
from cutlayer.sites.credentials import Credentials, fingerprint_of, name_in
from cutlayer.sites.transport import (
    CALL,
    CLOSED,
    GRPC_OPTIONS,
    PROTOCOLS_KEY,
    SAYS,
    SERVICE,
    UNASKED,
    Address,
    Channel,
    SupersededError,
)
from cutlayer.sites.transport.messages import Stop
from cutlayer.sites.transport.wire import LostError, RefusalError
from cutlayer.text import printable
from cutlayer.training import Observer

_MOST_WAITING, _MOST_CALLS, _SECONDS_TO_SEND_STOP = 4, 2100, 2
_REVOKED = "has a certificate that was revoked"


class EventLog:
    def __init__(self, path: Path, observer: Observer) -> None:
        self._path, self._observer, self._writing = path, observer, threading.Lock()

    def write(self, text: str) -> None:
        line = f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}"
        with self._writing, suppress(OSError):  # a full disk is for the checkpoint to report
            self._observer.note(line[11:])
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")


class Server:
    """The server calls `register` for each site that connects, in a thread of its own."""

    def __init__(
        self,
        credentials: Credentials,
        address: Address,
        deadline: float,
        event_log: EventLog,
        register: Callable[[str, Channel], None],
    ) -> None:
        self._credentials, self._address, self._deadline = credentials, address, deadline
        self._event_log, self._register = event_log, register
        self._listed, self._lock = credentials.sites(), threading.RLock()
        self._connected: dict[str, tuple[Channel, str]] = {}  # with its certificate's fingerprint
        self._server: grpc.Server | None = None
        self._stop_message: Stop | None = None
        self.disconnect_reasons: dict[str, LostError] = {}  # why each site was last lost
        self.finishing = set[Channel]()  # which have been sent the end, and so may close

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
        self._server = server
        local = ", for this machine only" if self._address.is_loopback else ""
        self._event_log.write(f"Listening on {self._address._replace(port=port)}{local}.")

    def close(self, reason: str, final: bool) -> None:
        with self._lock:
            self._stop_message = Stop(reason=reason[:2000], final=final)
            for channel, _ in self._connected.values():
                channel.end(LostError(reason))
        if self._server:
            self._server.stop(_SECONDS_TO_SEND_STOP).wait()

    def listed(self) -> list[str]:
        """Return the sites that the credentials now list, and disconnect any that was revoked."""
        with self._lock:
            with suppress(InputError):  # the file is being copied over
                self._listed = self._credentials.sites()
            for name, (channel, fingerprint) in self._connected.items():
                if self._listed.get(name) != fingerprint:
                    channel.end(RefusalError(_REVOKED))
            return list(self._listed)

    def ended_for_good(self, name: str) -> LostError | None:
        """Return why a site that is away would not be let in, or would not come, as it is."""
        error, (channel, _) = (
            self.disconnect_reasons.get(name),
            self._connected.get(name, (None, "")),
        )
        return error if error and error.final and channel and channel.ended else None

    def _connect(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        proven: Any = context.auth_context()
        certificate = x509.load_pem_x509_certificate(proven["x509_pem_cert"][0])
        name, origin = name_in(certificate), context.peer().partition(":")[2]

        def ended(error: LostError) -> None:
            is_clean = channel in self.finishing and str(error) == CLOSED
            if not (self._stop_message or is_clean):
                self._event_log.write(_ending(f"{name!r} at {origin}", error, admitted))
            if admitted:
                self.disconnect_reasons[name] = error
            why = Stop(reason=f"this site {error}"[:2000], final=error.final)
            channel.send(self._stop_message or why)
            # A frozen site takes nothing in, and would hold the call for ever.
            cancel = threading.Timer(_SECONDS_TO_SEND_STOP, context.cancel)
            cancel.daemon = True
            cancel.start()

        channel, admitted = Channel(self._deadline, _MOST_WAITING, ended), False
        if (offer := dict(context.invocation_metadata()).get(PROTOCOLS_KEY)) is not None:
            channel.protocols = list(map(int, re.findall(r"[0-9]{1,5}", str(offer))[:100]))
        if refusal := self._admit(name, fingerprint_of(certificate), channel):
            channel.end(refusal)
        else:
            admitted = True
            frames = _until_broken(incoming)
            threading.Thread(target=channel.listen, args=[frames], daemon=True).start()
            threading.Thread(target=self._try_register, args=[name, channel], daemon=True).start()
        return channel.outgoing()

    def _admit(self, name: str, fingerprint: str, channel: Channel) -> LostError | None:
        with self._lock:
            self.listed()
            if self._stop_message:
                return LostError("came as the coordinator stopped")
            if self._listed.get(name) != fingerprint:
                return RefusalError(_REVOKED)
            if name in self._connected and self._connected[name][0].is_alive():
                return LostError("is connected already")
            self._connected[name] = channel, fingerprint
            return None

    def _try_register(self, name: str, channel: Channel) -> None:
        try:
            self._register(name, channel)
        except SupersededError:
            channel.end(RefusalError(UNASKED))
        except LostError as error:
            channel.end(error)


def _ending(site: str, error: LostError, was_admitted: bool) -> str:
    if str(error).startswith(SAYS):
        return f"{site} has left. It {error}."
    return f"{'Refused' if error.final or not was_admitted else 'Lost'} {site}: it {error}."


def _until_broken(incoming: Iterator[bytes]) -> Iterator[bytes]:
    with suppress(grpc.RpcError):
        yield from incoming
