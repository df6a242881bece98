"""This is vLLM's NIXL connector, with a thread that rests while nothing is being copied.

NIXL's Python API has that thread poll its sockets with a timeout of zero, which takes a whole core. Any event ends the
wait at once, so the timeout matters only to a transport that gives none.
"""

import sys
from typing import Any

from vllm.distributed import nixl_utils
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector

_POLL_TIMEOUT_US = 1000


def _rest_between_events(bindings: Any) -> None:
    usual = bindings.nixlAgent

    def agent(name: str, config: Any) -> Any:
        config.pthrDelay = config.pthrDelay or _POLL_TIMEOUT_US
        return usual(name, config)

    bindings.nixlAgent = agent


# Every process that makes a connector imports this module first.
if nixl_utils.NixlWrapper is not None:
    _rest_between_events(sys.modules[nixl_utils.NixlWrapper.__module__].nixlBind)

__all__ = ["NixlConnector"]
