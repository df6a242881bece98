"""Clients drop thoughts from their history but return a call's `thoughtSignature`, so that carries the reasoning."""

import base64

_MARK = b"raygate:"
_SIGNATURES_FOLLOW = b"\xff"  # no text has it


def sign(reasoning: str, signatures: str = "") -> str:
    return base64.b64encode(
        _MARK + reasoning.encode() + (_SIGNATURES_FOLLOW + signatures.encode() if signatures else b"")
    ).decode()


def read_signature(signature: str) -> tuple[str, str]:
    """Its reasoning and the signatures packed in it. Both are empty for a signature that is not ours."""
    try:
        data = base64.urlsafe_b64decode(signature + "==")  # it takes both alphabets
        reasoning, _, signatures = data[len(_MARK) :].partition(_SIGNATURES_FOLLOW)
        return (reasoning.decode(), signatures.decode()) if data.startswith(_MARK) else ("", "")
    except ValueError:
        return "", ""


def is_ours(signature: str) -> bool:
    return any(read_signature(signature))
