"""This module checks that Ray's head answers. Ray itself would retry for many minutes, and print only warnings."""

import socket

from deployments.cluster.ray_internals import head_address

_TIMEOUT_S = 4
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class HeadGone(ConnectionError):
    """The head of the cluster is dead, frozen or cut off from this machine."""


def check_head(address: str) -> str | None:
    """Return where the head is that `ray.init(address)` would use, if any. Raise a HeadGone if it does not answer."""
    head = head_address(address)
    if head:
        greet(head)
    return head


def greet(head: str) -> None:
    """Raise a HeadGone unless the process at that `host:port` answers. The kernel would connect to a frozen one."""
    host, _, port = head.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT_S) as connection:
            connection.sendall(_HTTP2_GREETING)
            connection.recv(1)
    except ConnectionResetError:
        return  # which is how a head that wants TLS answers
    except ConnectionRefusedError:
        raise HeadGone(f"Ray's head at {head} is gone: nothing listens there") from None
    except TimeoutError:
        raise HeadGone(f"Ray's head at {head} is gone or cut off: it has not answered in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise HeadGone(f"Ray's head at {head} is gone or cut off: {error.strerror}") from None
