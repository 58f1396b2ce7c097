import stat
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

import cutlayer
from cutlayer.sites.credentials import Credentials


def test_each_party_has_a_private_folder_and_its_name_is_in_its_certificate():
    assert cutlayer.keys("keys", host="hub.example.org, 10.0.0.5", sites="b, Zürich 1") == [
        "Zürich 1",
        "b",
    ]
    for path in [Path("keys"), *Path("keys").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    Path("keys/b").rename("renamed")
    assert Credentials.of_site(Path("renamed")).name == "b"
    own = x509.load_pem_x509_certificate(Credentials.of_coordinator(Path("keys")).certificate)
    hosts = own.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(host.value) for host in hosts] == ["hub.example.org", "10.0.0.5"]


def test_adding_and_revoking_leave_the_others_keys_alone():
    cutlayer.keys("keys", sites="a,b")
    before = {path: path.read_bytes() for path in Path("keys").rglob("*.pem")}
    assert cutlayer.keys("keys", sites="c", revoke="a") == ["b", "c"]
    assert all(path.read_bytes() == content for path, content in before.items())
    assert list(Credentials.of_coordinator(Path("keys")).sites()) == ["b", "c"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sites": "A"}, "there is a 'A' already"),
        ({"sites": "../x"}, "letters and digits"),
        ({"sites": "coordinator"}, "another party's"),
        ({"sites": "x", "host": "hub:80"}, "without a port"),
        ({"revoke": "aa"}, 'Did you mean "a"'),
        ({}, "Name the sites"),
    ],
)
def test_bad_changes_change_nothing(change, cause):
    cutlayer.keys("keys", sites="a")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(cutlayer.InputError, match=cause):
        cutlayer.keys("keys", **change)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_the_wrong_folder_is_named():
    cutlayer.keys("keys", sites="a,b")
    Path("keys/b/key.pem").write_bytes(Path("keys/a/key.pem").read_bytes())
    for read, folder, cause in [
        (Credentials.of_site, "keys", "every party's"),
        (Credentials.of_site, "keys/coordinator", "not a site's"),
        (Credentials.of_site, "keys/b", "does not belong"),
        (Credentials.of_site, "nowhere", "not a folder that"),
        (Credentials.of_coordinator, "keys/a", "not the coordinator's"),
    ]:
        with pytest.raises(cutlayer.InputError, match=cause):
            read(Path(folder))


def requested(name="east", folder="east"):
    cutlayer.keys(folder, request=name)
    return f"{folder}/request.pem"


def test_a_key_that_a_site_makes_is_never_anywhere_else():
    assert cutlayer.keys("keys", sites="a", sign=requested()) == ["a", "east"]
    requested()  # again, while the answer is on its way
    assert cutlayer.keys("east", accept="keys/east.pem") == ["east"]
    own = Credentials.of_site(Path("east"))
    assert not any(own.key in path.read_bytes() for path in Path("keys").rglob("*.*"))
    assert stat.S_IMODE(Path("east/key.pem").stat().st_mode) == 0o600

    cutlayer.keys("keys", revoke="east", sign=requested())
    assert Credentials.of_site(Path("east")).key == own.key
    cutlayer.keys("east", accept="keys/east.pem")
    assert Credentials.of_site(Path("east")).key != own.key


def test_a_request_or_an_answer_that_does_not_fit_changes_nothing():
    cutlayer.keys("keys", sign=[requested(), requested("west", "west")])
    der = x509.load_pem_x509_csr(Path("west/request.pem").read_bytes()).public_bytes(Encoding.DER)
    forged = x509.load_der_x509_csr(der.replace(b"west", b"evil"))
    Path("forged.pem").write_bytes(forged.public_bytes(Encoding.PEM))
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for folder, change, cause in [
        ("keys", {"sign": "forged.pem"}, "has been changed"),
        ("keys", {"sign": "east/request.pem"}, "there is a 'east' already"),
        ("keys", {"sign": "keys/east.pem"}, "not a site's request"),
        ("keys", {"request": "x"}, "is the authority's"),
        ("east", {"request": "coordinator"}, "another party's"),
        ("east", {"accept": "keys/west.pem"}, "answers another request"),
        ("east", {"accept": "east/request.pem"}, "is not an answer"),
        ("east", {"accept": "keys/east.pem", "sites": "a"}, "steps of their own"),
        ("none", {"accept": "keys/east.pem"}, "awaits no answer"),
    ]:
        with pytest.raises(cutlayer.InputError, match=cause):
            cutlayer.keys(folder, **change)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
