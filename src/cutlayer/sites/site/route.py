"""This module finds a site's way to the coordinator, and why its certificate is not trusted."""

import os
import ssl
import urllib.request
from base64 import b64encode
from contextlib import closing
from http.client import HTTPException, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit

from cutlayer.sites.credentials import CERTIFICATE, KEY, Credentials
from cutlayer.sites.transport import Address

_SECONDS = 5
_OTHER_HOST = "has a certificate for another host. See the --host of cutlayer keys"
_BY_OPENSSL_CODE = {
    9: "has a certificate that is not valid yet. Check both machines' clocks",
    10: "has a certificate that has expired",
    62: _OTHER_HOST,
    64: _OTHER_HOST,
}


def proxy_for(address: Address) -> SplitResult | None:
    """Return the proxy that the environment names. gRPC reads only names in lower case."""
    if address.is_loopback or urllib.request.proxy_bypass(address.host):
        return None
    proxies = urllib.request.getproxies()
    named = os.environ.get("grpc_proxy") or proxies.get("https") or proxies.get("http")  # noqa: SIM112
    return urlsplit(named if "://" in named else f"http://{named}") if named else None


def certificate_fault(address: Address, credentials: Credentials) -> str | None:
    """Shake hands again with Python's TLS, whose errors have codes where gRPC's have only text."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    context.load_verify_locations(cadata=credentials.trusted.decode())
    host, proxy = address.host.strip("[]"), proxy_for(address)
    try:
        context.load_cert_chain(credentials.folder / CERTIFICATE, credentials.folder / KEY)
        first = (proxy.hostname or "", proxy.port or 443) if proxy else (host, address.port)
        with closing(HTTPSConnection(*first, timeout=_SECONDS, context=context)) as connection:
            if proxy:
                connection.set_tunnel(host, address.port, _authorisation(proxy))
            connection.connect()
    except ssl.SSLCertVerificationError as error:
        foreign = "has another authority's certificate than these keys trust"
        return _BY_OPENSSL_CODE.get(error.verify_code, foreign)
    except (OSError, HTTPException, ValueError):
        pass  # it is away, which the caller knows
    return None


def _authorisation(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    user = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {b64encode(user.encode()).decode()}"}
