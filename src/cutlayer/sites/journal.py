"""The coordinator's log of who came, went and was refused."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from cutlayer.text import printable
from cutlayer.training import Observer

_FAILED_HANDSHAKE = re.compile(rb"ssl_transport_security.*Handshake failed.*?:([A-Z][A-Z0-9_]+.*)")
_CAUSES = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it has no certificate",
    "expired": "its certificate has expired",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is another authority's",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
    "UNKNOWN_CA": "it trusts another authority",
}
_SECONDS_BETWEEN_REPEATS = 2


class Journal:
    def __init__(self, path: Path, observer: Observer) -> None:
        self._path, self._observer, self._writing = path, observer, threading.Lock()

    def say(self, text: str) -> None:
        line = f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}"
        with self._writing, suppress(OSError):  # a full disk is for the checkpoint to report
            self._observer.note(line[11:])
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")

    @contextmanager
    def hearing_tls(self) -> Iterator[None]:
        """gRPC tells of a failed handshake only on standard error, so that passes through here."""
        if os.environ.get("GRPC_VERBOSITY", "").upper() in ("ERROR", "NONE"):
            self._observer.note("While GRPC_VERBOSITY is set, failed handshakes are not logged.")
        (reading, writing), original, stream = os.pipe(), os.dup(2), sys.stderr
        reader = threading.Thread(target=self._sift, args=(reading, original), daemon=True)
        with os.fdopen(original, "w", 1, stream.encoding, "backslashreplace") as terminal:
            if stream is sys.__stderr__:  # so that progress bars still find a terminal
                sys.stderr = terminal
            os.dup2(writing, 2)
            os.close(writing)
            reader.start()
            try:
                yield
            finally:
                sys.stderr = stream
                os.dup2(original, 2)
                reader.join(1)

    def _sift(self, reading: int, original: int) -> None:
        last: dict[str, float] = {}
        with os.fdopen(reading, "rb") as lines:
            for line in lines:
                if not (failure := _FAILED_HANDSHAKE.search(line)):
                    os.write(original, line)
                    continue
                code = failure[1].decode(errors="replace")
                cause = next((_CAUSES[key] for key in _CAUSES if key in code), code)
                if time.monotonic() > last.get(cause, 0):
                    last[cause] = time.monotonic() + _SECONDS_BETWEEN_REPEATS
                    self.say(f"Refused a connection: {cause}.")
