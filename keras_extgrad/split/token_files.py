"""The file through which a server on loopback gives its token to the user who started it."""

import os
import socket
import tempfile
from pathlib import Path

from keras_extgrad.split.security import Token, host_of, is_loopback


def path_for(address: str) -> Path:
    """The file of the server at `address`. Its name has the machine's, as homes can be shared."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    host, port = host_of(address).replace(":", "."), int(address.rpartition(":")[2])
    return Path(state, "keras-extgrad", f"{socket.gethostname()}-{host}-{port}.token")


def write(address: str, secret: str) -> Path:
    path = path_for(address)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A temporary file is its owner's alone from the start, whatever the umask.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(secret)
        os.replace(file.name, path)
    except OSError as error:
        raise OSError(
            f"Could not write the server's token to {path} ({error.strerror}). Set XDG_STATE_HOME "
            "to a folder that you can write to, or give both sides a `token`."
        ) from None
    return path


def find(address: str) -> tuple[str, Token | None]:
    """Returns the address of this user's server at `address`, and its token if there is one.

    `localhost` stands for two addresses, and another user may listen on the one that the server
    has left free. So the token goes with the very address that it was written for.
    """
    host, port = host_of(address), address.rpartition(":")[2]
    candidates = [f"127.0.0.1:{port}", f"[::1]:{port}"] if host == "localhost" else [address]
    for candidate in candidates if is_loopback(host) else ():
        if (secret := _read(path_for(candidate))) is not None:
            return candidate, Token(secret)
    return address, None


def _read(path: Path) -> str | None:
    try:
        return path.read_text()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
