"""This module connects a site to the coordinator, and reconnects it when the connection breaks."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import grpc

from cutlayer.errors import RunError
from cutlayer.sites.credentials import Credentials
from cutlayer.sites.site.route import certificate_fault, proxy_for
from cutlayer.sites.transport import (
    CALL,
    GRPC_OPTIONS,
    PROTOCOLS_KEY,
    SERVICE,
    Address,
    Channel,
    SupersededError,
)
from cutlayer.sites.transport.wire import PROTOCOLS, LostError, RefusalError
from cutlayer.text import printable
from cutlayer.training import Observer

_FIRST_PAUSE, _LONGEST_PAUSE, _SECONDS_TO_CLOSE = 0.1, 5.0, 5.0
_DEADLINE, _MOST_WAITING = 60.0, 2000  # requests pile up only while rounds are redone
_Outcome = TypeVar("_Outcome")


def stay_connected(
    address: Address,
    credentials: Credentials,
    wait: float,
    observer: Observer,
    take_part: Callable[[Channel, Callable[[], None]], _Outcome],
) -> _Outcome:
    """Reconnect until `take_part` returns. That calls its second argument once it is admitted."""
    pause, due, was_admitted, said = _FIRST_PAUSE, time.monotonic() + wait, False, None
    while True:
        welcomed = threading.Event()
        try:
            with connected(address, credentials) as channel:
                return take_part(channel, welcomed.set)
        except SupersededError as error:
            raise RunError("The coordinator sent a request in mid-greeting.") from error
        except LostError as error:
            told = printable(f"The coordinator at {address} {error}.")
            if welcomed.is_set():
                pause, due, was_admitted, said = _FIRST_PAUSE, time.monotonic() + wait, True, None
            # A connection that broke may linger at the other end. A first one has no such excuse.
            if error.final or (not was_admitted and "connected already" in told):
                raise RunError(told) from error
            if time.monotonic() + pause > due:
                raise RunError(f"{told} Gave up after {wait:g} s.") from error
        if told != said:
            observer.note(f"{time.strftime('%H:%M:%S')} {told} Trying again.")
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause, said = min(2 * pause, _LONGEST_PAUSE), told


@contextmanager
def connected(address: Address, credentials: Credentials) -> Iterator[Channel]:
    tls = grpc.ssl_channel_credentials(
        credentials.trusted, credentials.key, credentials.certificate
    )
    proxy = proxy_for(address)
    options = [
        *GRPC_OPTIONS,
        ("grpc.http_proxy", proxy.geturl()) if proxy else ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # or gRPC would remember the last try's failure
    ]
    channel = Channel(_DEADLINE, _MOST_WAITING)
    with grpc.secure_channel(f"dns:///{address}", tls, options) as transport:
        call: Any = transport.stream_stream(f"/{SERVICE}/{CALL}")
        offer = [(PROTOCOLS_KEY, ",".join(map(str, PROTOCOLS)))]
        incoming = _with_clear_errors(
            call(channel.outgoing(), metadata=offer),
            partial(certificate_fault, address, credentials),
        )
        listener = threading.Thread(target=channel.listen, args=(incoming,), daemon=True)
        listener.start()
        try:
            yield channel
        finally:
            is_open = channel.ended is None  # then wait, so that the last message gets there
            channel.end(LostError("was left"))
            listener.join(_SECONDS_TO_CLOSE if is_open else 0)


def _with_clear_errors(
    incoming: Iterator[bytes], find_fault: Callable[[], str | None]
) -> Iterator[bytes]:
    try:
        yield from incoming
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE and (cause := find_fault()):
            raise RefusalError(cause) from error
        details = error.details() or ""
        raise LostError(f"cannot be reached ({details.rpartition(': ')[2]:.100})") from error
