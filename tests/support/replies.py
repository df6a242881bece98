"""Reading wire chunks in tests, with no help from the code under test."""

import json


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
