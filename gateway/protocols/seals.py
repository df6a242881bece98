"""Some upstreams want their signed reasoning back. A seal carries it through a client of another protocol.

Seals that a client has joined into one string can still be told apart.
"""

import base64
import json
import re
from contextlib import suppress
from typing import Any

_SEAL = re.compile(r"raygate\.([a-z]+)\.([A-Za-z0-9_=-]+);")


def seal(protocol: str, block: dict[str, Any]) -> str:
    return f"raygate.{protocol}.{base64.urlsafe_b64encode(json.dumps(block).encode()).decode()};"


def seals_in(signature: Any) -> str:
    """Drops a signature that is not ours."""
    return "".join(found[0] for found in _SEAL.finditer(signature)) if isinstance(signature, str) else ""


def unseal(protocol: str, seals: str) -> list[dict[str, Any]]:
    blocks = []
    for maker, packed in _SEAL.findall(seals):
        with suppress(ValueError, RecursionError):
            if maker == protocol and isinstance(block := json.loads(base64.urlsafe_b64decode(packed)), dict):
                blocks.append(block)
    return blocks
