"""Clients drop thoughts from their history but return a call's `thoughtSignature`, so that carries the reasoning."""

import base64

_MARK = b"raygate:"


def sign(reasoning: str) -> str:
    return base64.b64encode(_MARK + reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Empty for a signature that is not ours."""
    try:
        data = base64.urlsafe_b64decode(signature + "==")  # it takes both alphabets
        return data[len(_MARK) :].decode() if data.startswith(_MARK) else ""
    except ValueError:
        return ""
