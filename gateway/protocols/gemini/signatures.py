"""Clients drop thoughts from their history but return a call's `thoughtSignature`, so that carries the reasoning."""

import base64

from gateway.protocols.common.images import decoded_slices

_MARK = b"raygate:"
_SIGNATURES_FOLLOW = b"\xff"  # no text has it


def sign(reasoning: str, signatures: str = "") -> str:
    return base64.b64encode(
        _MARK + reasoning.encode() + (_SIGNATURES_FOLLOW + signatures.encode() if signatures else b"")
    ).decode()


def read_signature(signature: str) -> tuple[str, str]:
    """Its reasoning and the signatures packed in it. Both are empty for a signature that is not ours."""
    try:
        slices = decoded_slices(signature)
        if not (first := next(slices)).startswith(_MARK):
            return "", ""
        reasoning, _, signatures = b"".join([first[len(_MARK) :], *slices]).partition(_SIGNATURES_FOLLOW)
        return reasoning.decode(), signatures.decode()
    except ValueError:
        return "", ""
