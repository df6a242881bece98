"""Looks up what an upstream's reply will be like."""

from gateway.protocols import operation_named
from gateway.protocols.upstream.format import RelayFormat
from gateway.protocols.upstream.plan import RelayPlan


def relay_format(operation: str) -> RelayFormat:
    format = operation_named(operation).relay
    assert format, "no upstream serves an operation that has no such format"
    return format


def upstream_format(plan: RelayPlan) -> RelayFormat:
    """A count of tokens is plain JSON in every protocol."""
    format = relay_format(plan.operation)
    return RelayFormat(format.url) if plan.counts_tokens else format
