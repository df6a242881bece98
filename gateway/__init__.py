"""This is raygate's library, which needs no Ray. The names below are public; every module under it is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gateway.conversation import Constraint
from gateway.errors import GatewayError
from gateway.events import EngineChunk, TokenScore

if TYPE_CHECKING:
    from gateway.library.local import Postprocessor, Prepared, Preprocessor
    from gateway.library.relay import AliasRewriter, Relay
    from gateway.preprocess.sampling import SamplingSettings

__all__ = [
    "AliasRewriter",
    "Constraint",
    "EngineChunk",
    "GatewayError",
    "Postprocessor",
    "Prepared",
    "Preprocessor",
    "Relay",
    "SamplingSettings",
    "TokenScore",
]

# Every process imports this package, and most need none of these. They import every protocol.
_MODULES = {
    "AliasRewriter": "gateway.library.relay",
    "Postprocessor": "gateway.library.local",
    "Prepared": "gateway.library.local",
    "Preprocessor": "gateway.library.local",
    "Relay": "gateway.library.relay",
    "SamplingSettings": "gateway.preprocess.sampling",
}

if not TYPE_CHECKING:  # or a checker would take any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'gateway' has no attribute '{name}'")
        return getattr(import_module(_MODULES[name]), name)
