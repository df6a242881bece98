"""This module readies a replica for NIXL, which copies a prompt's cache from a prefiller to a decoder."""

import os
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import ray

from deployments.util.ports import claim_port, try_listening
from gateway.errors import ConfigError, at_setting
from gateway.vllm_versions import may_patch, needs_patch

_PORTS = range(5600, 5856)  # The first is vLLM's default.
_claims = ExitStack()


def check_nixl() -> None:
    if find_spec("nixl") is None:
        raise ConfigError("NIXL is not installed: install raygate with the extra `nixl`", at_setting("prefill"))
    if not may_patch():
        raise ConfigError(needs_patch("a prefill pool"), at_setting("prefill"))


def prepare_nixl(ranks: int) -> None:
    check_nixl()
    host = os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", ray.util.get_node_ip_address())
    if host.startswith("127."):
        # UCX would still listen on every interface.
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(_claim_ports(host, ranks))


def _claim_ports(host: str, count: int) -> int:
    """Claim that many ports in a row, and return the first.

    vLLM opens them much later, so until then only the claim keeps other replicas on the node from taking them.
    """
    for first in _PORTS[: len(_PORTS) - count + 1]:
        with suppress(OSError), ExitStack() as claims:
            for port in range(first, first + count):
                claims.enter_context(claim_port(port))
                try_listening(host, port)
            _claims.push(claims.pop_all())
            return first
    raise ConfigError(f"prefill: no port from {_PORTS[0]} to {_PORTS[-1]} is free for NIXL")
