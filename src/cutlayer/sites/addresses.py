"""HOST:PORT."""

import ipaddress
import re
from typing import NamedTuple, Self

from cutlayer.errors import InputError

_FORM = re.compile(r"([\w.-]*|\[[0-9a-fA-F:.]+\]):(\d{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, text: str) -> Self:
        """Without a host, it is loopback.

        >>> str(Address.of("7447")), str(Address.of("[::1]:80"))
        ('127.0.0.1:7447', '[::1]:80')
        """
        found = _FORM.fullmatch(f":{text}" if text.isdecimal() else text)
        if not found or int(found[2]) > 65535 or found[1] in ("unix", "unix-abstract"):
            raise InputError(f"{text!r:.80} should be HOST:PORT, as in hub.example.org:7447.")
        return cls(found[1] or "127.0.0.1", int(found[2]))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"
