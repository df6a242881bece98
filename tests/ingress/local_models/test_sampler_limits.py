"""In every protocol, a list that would overflow vLLM's sampler gets a 400 that names it."""

import pytest

from tests.support.protocols import NAMES, asking, send

TOO_LONG = {"allowed_token_ids": list(range(1025)), "bad_words": [digit * 250 for digit in "01234"]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", TOO_LONG)
@pytest.mark.parametrize("protocol", NAMES)
def test_chat_protocols(http, protocol, field, stream):
    request = asking(protocol, "Hi", max_tokens=5)
    request.pop("tools")
    request.get("generationConfig", request)[field] = TOO_LONG[field]
    response = send(http, protocol, "scripted", request, stream)
    assert response.status_code == 400
    assert f"Invalid '{field}'" in response.text


@pytest.mark.parametrize("field", TOO_LONG)
@pytest.mark.parametrize(
    ("path", "source"), [("/v1/completions", {"prompt": "a"}), ("/infill", {"input_prefix": "a", "input_suffix": "b"})]
)
def test_completions_and_infill(http, path, source, field):
    response = http.post(path, json={"model": "scripted-agent", field: TOO_LONG[field]} | source)
    assert response.status_code == 400
    assert f"Invalid '{field}'" in response.text
