"""Logprobs as Chat and Responses write them."""

from typing import Any

import orjson

from gateway.events import Logprob


def _scored(token: bytes, logprob: float | None) -> dict[str, Any]:
    return {"token": token.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(token)}


def token_scores(logprobs: list[Logprob]) -> list[orjson.Fragment]:
    """Written one by one, so that other threads run in between."""
    scores = (
        _scored(each.token, each.logprob) | {"top_logprobs": [_scored(*other) for other in each.top]}
        for each in logprobs
    )
    return [orjson.Fragment(orjson.dumps(each).decode()) for each in scores]
