"""Some upstreams want their signed reasoning back. A packed signature carries it through a client of another protocol.

Signatures that a client has joined into one string can still be told apart.
"""

import base64
import json
import re
from contextlib import suppress
from typing import Any

_PACKED = re.compile(r"raygate\.([a-z]+)\.([A-Za-z0-9_=-]+);")


def pack_signature(protocol: str, block: dict[str, Any]) -> str:
    return f"raygate.{protocol}.{base64.urlsafe_b64encode(json.dumps(block).encode()).decode()};"


def signatures_in(signature: Any) -> str:
    """Drops a signature that is not ours."""
    return "".join(found[0] for found in _PACKED.finditer(signature)) if isinstance(signature, str) else ""


def unpack_signature(protocol: str, signatures: str) -> list[dict[str, Any]]:
    blocks = []
    for maker, packed in _PACKED.findall(signatures):
        with suppress(ValueError, RecursionError):
            if maker == protocol and isinstance(block := json.loads(base64.urlsafe_b64decode(packed)), dict):
                blocks.append(block)
    return blocks
