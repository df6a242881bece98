"""Real providers' recorded replies, through to each protocol's SDK. The recordings are not part of the project."""

import json

import pytest

from tests.support.protocols import NAMES, asking, seen_by_client, seen_whole
from tests.support.relaying import across
from tests.support.server import ROOT

FOLDER = ROOT.parent / "shared/recordings"
FILES = sorted(each.name for each in FOLDER.glob("*.*"))
FAILURES = {
    "groq_failed_generation": "did not match schema",
    "openai_quota_in_stream": "quota",
    "openrouter_429": "rate-limited",
}
FILTERED = {"gemini_safety", "vertex_blocked_prompt"}
pytestmark = pytest.mark.skipif(not FILES, reason=f"no recorded replies were replayed, since {FOLDER} is missing")


def protocol_of(name):
    if "responses" in name or name == "openai_quota_in_stream":
        return "responses"
    return (
        "chat"
        if "compat" in name
        else {"anthropic": "anthropic", "gemini": "gemini", "vertex": "gemini"}.get(name.partition("_")[0], "chat")
    )


@pytest.mark.parametrize("file", FILES)
def test_every_client_sees_the_same_reply(file):
    name, wire, seen = file.partition(".")[0], (FOLDER / file).read_bytes(), []
    upstream = protocol_of(name)
    for client in NAMES:
        for streams in (False, True):
            output, error = across(client, upstream, asking(client, "Hi") | {"stream": streams}, wire)
            if name in FAILURES:
                assert FAILURES[name] in error.message and FAILURES[name].encode() in output
            elif name in FILTERED:
                assert error is None and any(
                    each in output for each in (b"content_filter", b"refusal", b"SAFETY", b"blockReason")
                )
            elif client == upstream:  # it has the provider's own fields, which the SDKs' strict types lack
                assert (error, b'"fast"' in output) == (None, True)
            else:
                assert error is None
                seen.append(seen_by_client(client, output) if streams else seen_whole(client, json.loads(output)))
    assert all(each == seen[0] and (each.text or each.calls) for each in seen)
    assert all(bool(each.calls) == ("call" in name) for each in seen)
