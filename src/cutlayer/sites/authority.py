"""This module runs a private certificate authority, which makes keys or signs sites' requests."""

import ipaddress
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cutlayer.errors import InputError, describe, unknown_choice
from cutlayer.sites.credentials import (
    AUTHORITY,
    CERTIFICATE,
    COORDINATOR,
    KEY,
    PARTY,
    PEM,
    TRUSTED,
    fingerprint_of,
    name_faults,
    subject_of,
    write_key,
    write_party,
    write_private,
)
from cutlayer.sites.key_requests import read_request
from cutlayer.training import storage

_MOST_SITES = 1000
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_AUTHORITY_DAYS, _PARTY_DAYS = 3650, 730
_USAGE = x509.oid.ExtendedKeyUsageOID


def change_keys(
    folder: Path,
    hosts: Sequence[str],
    add: Sequence[str],
    revoke: Sequence[str],
    sign: Sequence[Path] = (),
) -> list[str]:
    """Make the folder or change it, and return the sites that it then lists."""
    is_new, party = not (folder / AUTHORITY).exists(), folder / COORDINATOR / PARTY
    listed: dict[str, str] = storage.read_json(party)["sites"] if party.exists() else {}
    faults = [unknown_choice("--revoke", name, listed) for name in revoke if name not in listed]
    listed = {name: fingerprint for name, fingerprint in listed.items() if name not in revoke}
    requests = list(map(read_request, sign))
    new = [*add, *(name for name, _ in requests)]
    faults += _name_faults(new, list(listed), "--sign" if sign and not add else "--sites")
    if is_new and party.exists() and (new or hosts):
        faults.append(f"{folder} has no {AUTHORITY}/, without which no certificate can be made.")
    if not (new or (party.exists() and (hosts or revoke))):
        faults.append("Name the sites, as in --sites north,south, or their requests with --sign.")
    wanted = add if party.exists() else [*add, COORDINATOR]
    for taken in (folder / name for name in wanted if (folder / name).exists() and not faults):
        if not (taken / PARTY).exists():
            faults.append(f"{taken} is in the way, and holds no keys.")
    addresses = list(map(_address, _with_loopback(hosts)))
    if faults:
        raise InputError(*faults)
    try:
        if new or hosts:
            authority = _Signer.made(folder / AUTHORITY) if is_new else _Signer.read(folder)
            if hosts or not party.exists():
                authority.issue(folder / COORDINATOR, addresses)
            for name in add:
                listed[name] = authority.issue(folder / name, [])
                write_party(folder / name, {})
            for name, key in requests:
                listed[name] = authority.answer(name, key, folder / f"{name}.pem")
        write_party(folder / COORDINATOR, {"sites": dict(sorted(listed.items()))})
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot change the keys in {folder} ({describe(error)}).") from error
    return sorted(listed)


def _name_faults(names: Sequence[str], listed: list[str], flag: str) -> Iterator[str]:
    if len(names) + len(listed) > _MOST_SITES:
        yield f"{flag}: the limit is {_MOST_SITES:,} sites."
        return
    taken = {name.casefold() for name in listed}
    for name in names:
        yield from name_faults(flag, name)
        if name.casefold() in taken:
            yield f"{flag}: there is a {name!r} already. To renew its keys, --revoke it too."
        taken.add(name.casefold())


def _with_loopback(hosts: Sequence[str]) -> list[str]:
    is_local = not hosts or any(host in _LOOPBACK for host in hosts)
    return list(dict.fromkeys([*hosts, *_LOOPBACK] if is_local else hosts))


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", host, re.ASCII):
            return x509.DNSName(host)
    raise InputError(f"--host: {host!r:.80} should be a host's name or address, without a port.")


@dataclass(frozen=True)
class _Signer:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def made(cls, folder: Path) -> Self:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        key, name = write_key(folder / KEY), f"cutlayer authority {secrets.token_hex(4)}"
        draft = _builder(name, key.public_key(), None, _AUTHORITY_DAYS)
        draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        certificate = draft.sign(key, hashes.SHA256())
        write_private(folder / CERTIFICATE, certificate.public_bytes(PEM))
        return cls(key, certificate)

    @classmethod
    def read(cls, parent: Path) -> Self:
        key: Any = serialization.load_pem_private_key((parent / AUTHORITY / KEY).read_bytes(), None)
        own = (parent / AUTHORITY / CERTIFICATE).read_bytes()
        return cls(key, x509.load_pem_x509_certificate(own))

    def issue(self, folder: Path, addresses: list[x509.GeneralName]) -> str:
        """Write a party's keys, and return their fingerprint."""
        certificate = self._signed(folder.name, write_key(folder / KEY).public_key(), addresses)
        write_private(folder / CERTIFICATE, certificate.public_bytes(PEM))
        write_private(folder / TRUSTED, self.certificate.public_bytes(PEM))
        return fingerprint_of(certificate)

    def answer(self, name: str, key: ec.EllipticCurvePublicKey, file: Path) -> str:
        """Write a site's certificate and the authority's in one file, which holds no secret."""
        certificate = self._signed(name, key, [])
        write_private(file, certificate.public_bytes(PEM) + self.certificate.public_bytes(PEM))
        return fingerprint_of(certificate)

    def _signed(
        self, name: str, key: ec.EllipticCurvePublicKey, addresses: list[x509.GeneralName]
    ) -> x509.Certificate:
        """Only a party with addresses may serve."""
        usage = x509.ExtendedKeyUsage([_USAGE.SERVER_AUTH if addresses else _USAGE.CLIENT_AUTH])
        draft = _builder(name, key, self.certificate.subject, _PARTY_DAYS)
        draft = draft.add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        draft = draft.add_extension(usage, critical=True)
        if addresses:
            draft = draft.add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        return draft.sign(self.key, hashes.SHA256())


def _builder(
    name: str, key: ec.EllipticCurvePublicKey, issuer: x509.Name | None, days: int
) -> x509.CertificateBuilder:
    subject, now = subject_of(name), datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer or subject,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),  # for a site whose clock is behind
        not_valid_after=now + timedelta(days=days),
    )
