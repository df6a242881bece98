"""One line of JSON for each request."""

import json

from deployments.ingress.visit import Visit
from deployments.log import logger


def log_request(visit: Visit, now: float, trace_id: str | None) -> None:
    moments = {"queue_s": visit.started_at, "first_token_s": visit.first_token_at, "total_s": now}
    fields = {
        "id": visit.id,
        "key": visit.key.name,
        "route": visit.route,
        "asked": visit.asked,
        "model": visit.model,
        "outcome": visit.outcome,
        "status": visit.status,
        "code": visit.code,
        "prompt_tokens": visit.usage.prompt_tokens,
        "cached_tokens": visit.usage.cached_tokens,
        "output_tokens": visit.usage.output_tokens,
        "estimated": visit.is_estimate,
        **{name: moment and round(moment - visit.began_at, 4) for name, moment in moments.items()},
        "failovers": visit.failovers,
        "fallbacks": visit.fallbacks,
        "repairs": visit.repairs,
        "trace_id": trace_id,
    }
    logger.info("request %s", json.dumps(fields))  # in ASCII, so that a client's text cannot break the line
