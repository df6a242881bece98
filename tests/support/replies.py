"""Making replies from tokens, and reading wire chunks with no help from the code under test."""

import json
import math

from gateway import EngineChunk, GatewayError, Postprocessor, TokenScore


def user(text):
    return [{"role": "user", "content": text}]


def events_of(wire):
    """The payload of each `data:` event: JSON, or the string "[DONE]"."""
    text = wire if isinstance(wire, str) else b"".join(wire).decode()
    assert text.endswith("\n\n")
    payloads = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1] if event != ": ping"]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def choices_of(events, index=0):
    chunks = [event for event in events if event != "[DONE]" and "error" not in event]
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def text_of(events, index=0):
    return "".join(c["text"] if "text" in c else c["delta"].get("content", "") for c in choices_of(events, index))


def reasons_of(events, index=0):
    return [choice["finish_reason"] for choice in choices_of(events, index) if choice["finish_reason"]]


def chunks_of(token_ids, sizes=(1,), reason="length", choice=0, scored=False):
    chunks, start = [], 0
    while start < len(token_ids):
        ids = token_ids[start : start + sizes[len(chunks) % len(sizes)]]
        logprobs = [TokenScore(-1.0, [(each, -1.0), (100, -math.inf)]) for each in ids] if scored else None
        chunks.append(EngineChunk(ids, choice, logprobs=logprobs))
        start += len(ids)
    chunks[-1].finish_reason = reason
    return chunks


def wire_of(preprocessor, request, said, protocol="chat", sizes=(1,), reason="stop", cached=0, scored=False):
    """The reply to `request` when the model writes `said`, which is text or ids."""
    tokenizer = preprocessor.tokenizer
    token_ids = tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else said
    chunks = chunks_of(token_ids + [tokenizer.eos_token_id] * (reason == "stop"), sizes, reason, scored=scored)
    chunks[0].cached_tokens = cached
    reply = Postprocessor(
        preprocessor.prepare({"model": "alias", **request}, protocol), tokenizer, id="a" * 32, created=7
    )
    wire, _ = reply.push_many(chunks)
    return b"".join(wire + reply.fail(GatewayError("It broke.", 503, "replica_lost")) * (reason is None))


def typed_events_of(wire):
    """The events of a protocol that names each one after its type."""
    events = []
    for block in (wire if isinstance(wire, str) else wire.decode()).split("\n\n")[:-1]:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def folded(events):
    """A Chat stream's reasoning, text, calls and finish reason."""
    deltas = [choice["delta"] for choice in choices_of(events)]
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        assert ("id" in piece) == (piece["index"] not in calls)
        name, arguments = calls.get(piece["index"], (piece["function"].get("name"), ""))
        calls[piece["index"]] = (name, arguments + piece["function"]["arguments"])
    assert list(calls) == list(range(len(calls)))
    (reason,) = reasons_of(events)
    return "".join(delta.get("reasoning", "") for delta in deltas), text_of(events), list(calls.values()), reason
