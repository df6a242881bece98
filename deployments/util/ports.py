"""Ports that Serve or vLLM opens some time after they are chosen."""

import socket


def try_listening(host: str, port: int) -> None:
    """Raises OSError if it cannot."""
    socket.create_server((host, port), family=socket.getaddrinfo(host, None)[0][0]).close()


def claim_port(port: int, host: str | None = None) -> socket.socket:
    """Until the result is closed, the same claim raises OSError in every process on this machine."""
    name = f"\0raygate-port-{port}" + (f"-{host}" if host else "")
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(name[:100])
    except OSError:
        claim.close()
        raise
    return claim
