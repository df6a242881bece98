import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.reading import read_live_config
from gateway.errors import ConfigError
from gateway.guards.texts import TextWalk
from gateway.guards.wrappings import Media
from gateway.protocols.common.signed_reasoning import FOREIGN, Signer
from gateway.protocols.gemini.signatures import read_signature, sign

SECRET = "ada@example.com"
NAMES = st.sampled_from(
    ["type", "id", "name", "role", "data", "url", "input", "arguments", "signature", "properties", "text", SECRET]
)
STRINGS = st.sampled_from([SECRET, "user", "image", "tool_use", "AAAA", "", f"data:image/png;base64,{SECRET}", "{}"])
VALUES = st.recursive(STRINGS | st.booleans(), lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner))


def redacted(value):
    return TextWalk(lambda text: text.replace(SECRET, "X")).request({"messages": value}, "messages")["messages"]


def seen(value):
    texts = []
    walk = TextWalk(lambda text: texts.append(text) or text)
    walk.request({"messages": value}, "messages")
    return texts, walk.media


@given(VALUES)
def test_no_shape_hides_a_text_and_the_request_itself_is_not_changed(value):
    before = json.dumps(value)
    after = redacted(value)

    assert SECRET not in json.dumps(after)
    assert json.dumps(value) == before
    if SECRET not in before:
        assert after is value


def test_data_shows_its_long_numbers_and_its_ids_and_loses_no_member():
    data = {"type": "vip", "card": 4111111111111111, "count": 3}
    assert seen({"type": "tool_use", "id": "c1", "input": data})[0] == ["vip", "4111111111111111"]
    assert redacted({"args": {"X": 1, SECRET: 2}}) == {"args": {"X": 1, "X (2)": 2}}


def test_reasoning_in_raygates_own_signatures_is_changed_or_dropped():
    assert read_signature(redacted({"thoughtSignature": sign(SECRET)})["thoughtSignature"]) == ("X", "")
    assert redacted({"signature": Signer("a").pack("anthropic", {"thinking": SECRET})}) == {"signature": FOREIGN}
    assert seen({"signature": "EqQBCkYIBxgC+/=="}) == ([], [])


@pytest.mark.parametrize(
    ("media_type", "saved_as", "written_as"),
    [
        ("text/csv", "utf-16", "utf-8"),
        ("text/plain;charset=latin-1", "latin-1", "latin-1"),
        ("application/x-python", "utf-8", "utf-8"),
    ],
)
def test_a_text_file_is_decoded_and_encoded_again(media_type, saved_as, written_as):
    data = base64.b64encode(f"é {SECRET}".encode(saved_as)).decode()
    changed = redacted({"mimeType": media_type, "data": data})["data"]

    assert base64.b64decode(changed).decode(written_as) == "é X"


def test_images_and_other_files_are_listed_apart_from_the_text():
    pdf = base64.b64encode(b"%PDF-1.4").decode()
    parts = [
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}},
        {"type": "input_file", "filename": "a.pdf", "file_data": pdf},
        {"type": "input_audio", "input_audio": {"format": "wav", "data": "UklG"}},
    ]
    texts, media = seen(parts)

    assert texts == ["a.pdf"]
    assert media == [
        Media("https://example.com/a.png", is_image=True),
        Media("data:image/png;base64,iVBO", is_image=True),
        Media(f"data:application/pdf;base64,{pdf}", is_image=False),
        Media("data:audio/wav;base64,UklG", is_image=False),
    ]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({}, "either a `url` or an `app`"),
        ({"url": "pii:8080"}, "http://"),
        ({"app": "a", "models": []}, "would see nothing"),
        ({"app": "a", "models": ["smart"]}, "is an alias"),
        ({"app": "a", "models": ["clod"]}, "is not a model"),
    ],
)
def test_a_guard_that_would_guard_nothing_is_refused(settings, problem):
    config = {"upstreams": {"cloud": {"provider": "openai"}}, "aliases": {"smart": "cloud"}}
    with pytest.raises(ConfigError, match=f"guard 'pii'.*{problem}"):
        read_live_config(config | {"guards": [{"name": "pii", **settings}]}, [])
