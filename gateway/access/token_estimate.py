"""How many tokens a request's body holds, where nothing has counted them."""

import re

_BYTES_OF_A_TOKEN = 4
_SAMPLES, _SAMPLE_BYTES = 64, 256
_BASE64 = re.compile(rb"[A-Za-z0-9+/=_\\-]{%d}" % _SAMPLE_BYTES)


def estimate_tokens(body: bytes) -> int:
    """Inline images are left out: each has far fewer tokens than its base64."""
    starts = range(0, len(body) or 1, max(len(body) // _SAMPLES, _SAMPLE_BYTES))
    text_share = sum(not _BASE64.match(body, start) for start in starts) / len(starts)
    return int(len(body) * text_share / _BYTES_OF_A_TOKEN)
