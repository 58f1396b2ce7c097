"""The coordinator keeps one connection to each site, over which it holds one run after another."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from cutlayer.sites.coordinator.server import EventLog, Server
from cutlayer.sites.credentials import Credentials
from cutlayer.sites.negotiation import CONSORTIA, negotiate_with_site
from cutlayer.sites.transport import Address, Channel, SupersededError
from cutlayer.sites.transport.messages import Hello, Over, Received
from cutlayer.sites.transport.wire import LeftError, LostError

Register = Callable[[str, Channel], None]
_Found = TypeVar("_Found")
_POLL_SECONDS, _SECONDS_BETWEEN_REMINDERS, _SECONDS_BETWEEN_CHECKS = 0.02, 60, 2
_SECONDS_TO_COME_BACK = 10  # for a site that was refused, if nothing else is waited for


class ReplacedError(Exception):
    """The run that a site was registering for has made way for another."""


class Connections:
    """Each site has a thread here, which registers it for every run that begins."""

    def __init__(
        self, credentials: Credentials, address: Address, deadline: float, event_log: EventLog
    ) -> None:
        self.server = Server(credentials, address, deadline, event_log, self._attend)
        self.event_log, self._changed = event_log, threading.Condition()
        self._register: Register | None = None
        self._channels: dict[str, Channel] = {}
        self._given_up: dict[str, LostError] = {}  # with the refusal that was waited out

    def begin(self, register: Register) -> None:
        self._register = register
        self.server.open()
        self.notify()

    def end_series(self) -> None:
        channels = {name: own for name, own in self._channels.copy().items() if own.is_alive()}
        for channel in channels.values():
            self.server.finishing.add(channel)
            channel.task += 1
            channel.send(Over())
        for channel in channels.values():
            with suppress(LostError, SupersededError):
                channel.expect_tensors(Received, {}, 1)

    def notify(self) -> None:
        """Wake the sites' threads, since something that they wait for has been decided."""
        with self._changed:
            self._changed.notify_all()

    def wait_in_thread(
        self, find: Callable[[], _Found | None], channel: Channel, register: Register | None = None
    ) -> _Found:
        """Wait in a site's thread, while its connection lasts and the run is `register`'s."""
        with self._changed:
            while True:
                if register and register != self._register:
                    raise ReplacedError
                if (found := find()) is not None:
                    return found
                if channel.ended:
                    raise channel.ended
                self._changed.wait(_SECONDS_BETWEEN_CHECKS)

    def members(self) -> list[str]:
        """List the sites whose keys count, and that have not left for good."""
        gone = self.server.ended_for_good
        return [name for name in self.server.listed() if not isinstance(gone(name), LeftError)]

    def wait_for(self, missing: Callable[[], list[str]], seconds: float, spare: int = 0) -> None:
        """Wait until none is missing. Up to `spare` that were refused get only a short while."""
        began, only_refused_since = time.monotonic(), None
        reminder = began + 1
        while (names := missing()) and (now := time.monotonic()) < began + seconds:
            refused = {name: why for name in names if (why := self.server.ended_for_good(name))}
            if len(refused) < len(names) or len(names) > spare:
                only_refused_since = None
            elif refused.items() <= self._given_up.items():
                return
            elif now - (only_refused_since := only_refused_since or now) > _SECONDS_TO_COME_BACK:
                self._given_up |= refused
            if now > reminder:
                reminder += _SECONDS_BETWEEN_REMINDERS
                self.event_log.write(
                    f"Waiting up to {began + seconds - now:.0f} s for {_listed(names)}."
                )
            for channel in self._channels.copy().values():
                channel.is_alive()  # which ends one that has gone silent
            time.sleep(_POLL_SECONDS * (1 + len(self._channels) / 20))

    def _attend(self, name: str, channel: Channel) -> None:
        version = channel.expect(Hello).version
        self.event_log.write(f"{name!r} has connected, with cutlayer {version:.20}.")
        negotiate_with_site(channel)
        self._channels[name], last = channel, None
        while True:
            register = self.wait_in_thread(partial(self._other_than, last), channel)
            if last:
                if CONSORTIA not in channel.features:
                    raise LostError("must connect again, since the run starts again")
                channel.task += 1
            with suppress(ReplacedError):
                register(name, channel)
            last = register

    def _other_than(self, last: Register | None) -> Register | None:
        return None if self._register == last else self._register


def _listed(names: Collection[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more
