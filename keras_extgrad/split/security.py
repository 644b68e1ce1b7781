"""Who may talk to whom: addresses and the token."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+)):([0-9]{1,5})")


def host_of(address: str) -> str:
    """Returns the host of `"host:port"`."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if match is None or not 0 < int(match[3]) < 2**16:
        raise ValueError(
            f"An address is 'host:port', as in '127.0.0.1:7411' or '[::1]:7411'; got {address!r}."
        )
    return match[1] or match[2]


def is_loopback(host: str) -> bool:
    """Whether `host` is this machine for certain. No name but `localhost` is taken on trust."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_protection(host: str, *, tls: bool, token: bool, insecure: bool) -> None:
    """Raises if traffic would leave this machine without both TLS and a token."""
    if insecure or is_loopback(host) or (tls and token):
        return
    missing = " and ".join(name for name, has in (("TLS", tls), ("a token", token)) if not has)
    raise ValueError(
        f"{host!r} is not a loopback address, so it needs TLS and a token, and lacks {missing}. "
        "Set both, or opt out with `insecure=True` (`--insecure`) on a network that you trust."
    )


class Token:
    """A shared secret that does not show when printed."""

    def __init__(self, secret: str) -> None:
        if not isinstance(secret, str) or not re.fullmatch(r"[!-~]{1,1024}", secret):
            raise ValueError(
                "A token is 1 to 1024 printable ASCII characters without spaces or line breaks. "
                "`secrets.token_urlsafe()` makes a good one."
            )
        self._credential = f"Bearer {secret}"

    def __repr__(self) -> str:
        return "Token(...)"

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata that presents the token."""
        return (("authorization", self._credential),)

    def admits(self, metadata: Iterable[tuple[str, str]]) -> bool:
        """Whether the metadata presents the token, in a time that tells nothing about it."""
        given = dict(metadata).get("authorization", "")
        # Digests have one length, which hides the token's.
        return hmac.compare_digest(_digest(given), _digest(self._credential))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
