"""One party's folder of keys, as `keys` wrote it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from cutlayer.errors import InputError, describe
from cutlayer.training import storage

AUTHORITY, COORDINATOR = "authority", "coordinator"
KEY, CERTIFICATE, TRUSTED, PARTY = "key.pem", "certificate.pem", "authority.pem", "party.json"


def name_in(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if names else ""


def fingerprint_of(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


@dataclass(frozen=True)
class Credentials:
    folder: Path
    name: str
    key: bytes
    certificate: bytes
    trusted: bytes

    @classmethod
    def of_coordinator(cls, folder: Path) -> Self:
        found = cls._read(folder / COORDINATOR if (folder / COORDINATOR).is_dir() else folder)
        if found.name != COORDINATOR:
            raise InputError(f"--keys: {folder} is {found.name!r}'s, and not the coordinator's.")
        if not found.sites():
            raise InputError(f"--keys: {folder} lists no site. Add some with cutlayer keys.")
        return found

    @classmethod
    def of_site(cls, folder: Path) -> Self:
        if (folder / COORDINATOR).is_dir():
            raise InputError(f"--keys: {folder} holds every party's keys. Name one site's folder.")
        found = cls._read(folder)
        if found.name == COORDINATOR:
            raise InputError(f"--keys: {folder} is the coordinator's, and not a site's.")
        return found

    @classmethod
    def _read(cls, folder: Path) -> Self:
        try:
            key, own, trusted = ((folder / f).read_bytes() for f in (KEY, CERTIFICATE, TRUSTED))
            certificate = x509.load_pem_x509_certificate(own)
            certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(trusted))
            public = serialization.load_pem_private_key(key, None).public_key()
        except Exception as error:
            raise InputError(
                f"--keys: {folder} is not a folder that cutlayer keys made ({describe(error)})."
            ) from error
        if public != certificate.public_key():
            raise InputError(f"--keys: in {folder}, {KEY} does not belong to {CERTIFICATE}.")
        storage.read_json(folder / PARTY)
        return cls(folder, name_in(certificate), key, own, trusted)

    def sites(self) -> dict[str, str]:
        """The coordinator's, read afresh, each with its one valid certificate's fingerprint."""
        listed = storage.read_json(self.folder / PARTY).get("sites")
        if not isinstance(listed, dict):
            raise InputError(f"{self.folder / PARTY} has lost its list of sites.")
        return dict(sorted(listed.items()))
