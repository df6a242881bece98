"""The page of requests."""

import json

from playwright.sync_api import expect

from tests.support.keys import key
from tests.support.scripted import script
from tests.support.upstream_replies import TEXT, stream
from tests.usage.conftest import KEYS
from tests.usage.console.conftest import MARKUP, sign_in

HISTORY = [
    {"role": "user", "content": "word " * 200},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": script(" a", repeat=3, wait_s=0.2, pace_s=0.05)},
]


def test_a_request_has_a_timeline_and_the_reason_for_its_miss(page, server, as_):
    for id, system in [("first", "Be brief."), (MARKUP, "Be long.")]:
        body = {"model": "mini", "messages": [{"role": "system", "content": system}, *HISTORY]}
        as_("ada").post("/v1/chat/completions", json=body, headers={"x-request-id": id})
    as_("bob").post("/v1/chat/completions", json={"model": "none", "messages": HISTORY})
    page.set_viewport_size({"width": 340, "height": 700})
    sign_in(page, server, tab="requests")
    listed = page.get_by_role("region", name="Latest requests")
    expect(listed.locator(".badge")).to_have_text(["refused", "ok", "ok"])
    page.locator("#request-filters").get_by_label("Key").press_sequentially("ada\t")
    expect(listed.get_by_role("link")).to_have_text([MARKUP, "first"])

    page.get_by_role("region", name="Cache misses").get_by_role("link").click()
    request = page.locator("#request")
    expect(request).to_contain_text("scripted (asked for as mini)")
    expect(request).to_contain_text("The system prompt changed")
    expect(request.locator(".legend")).to_contain_text("Generating")
    expect(request).to_contain_text("There is none.")
    widths = request.locator(".timeline span").evaluate_all("bars => bars.map(bar => bar.offsetWidth)")
    assert len(widths) >= 3
    assert 250 < sum(widths) <= page.evaluate("document.documentElement.scrollWidth") <= 340
    assert page.locator("#bold").count() == 0

    request.get_by_role("link", name="first").click()
    expect(request).to_contain_text("A new conversation")
    page.get_by_label("Open by id").press_sequentially("other\n")
    expect(request).to_contain_text("No request has the id 'other'")


def test_a_capture_opens_in_the_playground_which_sends_the_same_request(page, server, as_, mock):
    server.configure(keys=[*KEYS, key("cy", capture=True)])
    mock.answer("cloud", stream("chat", calls=[]))
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": MARKUP},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "ok", "tool_call_id": "a"},
    ]
    tools = [{"type": "function", "function": {"name": "read"}}]
    body = {"model": "cloud", "messages": messages, "tools": tools, "temperature": 0.5, "seed": 7, "stream": True}
    as_("cy").post("/v1/chat/completions", json=body, headers={"x-request-id": "mine"})

    sign_in(page, server, tab="requests?id=mine")
    expect(page.get_by_role("region", name="Capture").locator(".content")).to_have_text(
        ["Be brief.", MARKUP, "", "ok", TEXT]
    )
    page.get_by_role("button", name="Open in the playground").click()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    assert json.loads(page.get_by_label("Other fields").input_value()) == {"seed": 7}
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("log").locator(".content")).to_have_text([MARKUP, "", "ok", TEXT])

    first, again = (received.json for received in mock.received["cloud"])
    assert (again, page.locator("#bold").count()) == (first, 0)
