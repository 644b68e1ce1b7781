"""Keeps a client and a server of one process from waiting for each other's JAX devices.

JAX runs one computation on several devices at a time. A distributed client waits for its server in
the middle of one, so that of a server whose variables are distributed too would never start.
"""

from typing import Any

from keras_extgrad.split.security import host_of, is_loopback

# The ports of this process's running servers that compute on several devices.
distributed_ports: set[int] = set()


def are_distributed(*owners: Any) -> bool:
    """Whether any of these has a Keras variable on several JAX devices."""
    values = [v.value for owner in owners for v in getattr(owner, "variables", ())]
    return any(hasattr(v, "sharding") and len(v.sharding.device_set) > 1 for v in values)


def check_server(address: str) -> None:
    """Raises if the server at `address` could never answer a distributed client."""
    if int(address.rpartition(":")[2]) in distributed_ports and is_loopback(host_of(address)):
        raise ValueError(
            f"The client and the server at {address} are both under a `keras.distribution` in one "
            "process, and would wait for each other's devices. Make the server, its model, its "
            "optimizer and its metrics outside the distribution, or run it in another process."
        )
