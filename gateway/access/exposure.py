"""A gateway that strangers can use gets a warning."""

import ipaddress


def exposure(host: str, needs_key: bool) -> str | None:
    """Return the warning, if the gateway has no keys and listens beyond loopback."""
    if needs_key or is_loopback(host):
        return None
    return (
        f"The gateway listens on {host} with no `keys`, so anyone who can reach it can use every model and upstream. "
        "That ends with its first key: see `raygate keys` and `raygate key`."
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
