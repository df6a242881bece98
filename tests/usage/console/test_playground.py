"""The playground sends what it shows, once."""

import json
import os
import subprocess

from playwright.sync_api import expect

from tests.support.keys import secret
from tests.support.mock_providers import BACKENDS, MockProviders
from tests.support.mock_upstream import HANG, RESET
from tests.support.provider_checks import signature_of
from tests.support.upstream_replies import TEXT, THOUGHT, call_piece, chunk, sse, stream
from tests.usage.console.conftest import MARKUP, sign_in, tab_to


def open_playground(page, server):
    sign_in(page, server, tab="playground")
    page.locator("#model").select_option("cloud")
    return page.locator("#message"), page.get_by_role("log")


def test_a_chat_with_reasoning_and_tools_goes_by_keyboard_and_curl_sends_the_same(page, server, mock):
    message, log = open_playground(page, server)
    mock.answer("cloud", stream("chat"))
    tab_to(page, page.get_by_role("button", name="Insert an example tool"))
    page.keyboard.press("Enter")
    tab_to(page, message)
    page.keyboard.type(f"{MARKUP} $HOME\n")
    expect(log.locator(".call")).to_have_text(['Tool call read{"path": "a"}', 'Tool call read{"path": "b c"}'])
    expect(log.locator(".reasoning, .assistant .content")).to_have_text([THOUGHT, TEXT])
    expect(page.get_by_label("Result of read").first).to_be_focused()
    mock.answer("cloud", stream("chat", text=MARKUP, calls=[]))
    page.keyboard.type("one\ntwo\n")
    expect(message).to_be_focused()
    expect(log.locator(".assistant").last).to_contain_text(f"{MARKUP}100 input and 20 output tokens")
    expect(page.get_by_text("export RAYGATE_KEY=")).to_be_visible()
    command = page.get_by_role("region", name="curl command").inner_text()
    variables = {"PATH": os.environ["PATH"], "RAYGATE_KEY": secret("ada")}
    subprocess.run(["sh", "-c", command], env=variables, capture_output=True, check=True)
    _, sent, by_curl = (json.loads(each.body) for each in mock.received["cloud"])
    assert (by_curl, secret("ops") in command, page.locator("#bold").count()) == (sent, False, 0)
    assert [each["content"] for each in sent["messages"]] == [f"{MARKUP} $HOME", TEXT, "one", "two"]
    assert sent["tools"][0]["function"]["name"] == "get_weather"


def test_what_is_shown_of_a_stopped_or_failed_reply_is_what_is_sent(page, server, mock):
    message, log = open_playground(page, server)
    mock.answer("cloud", sse(chunk({"content": "so far"}), call_piece(0, '{"pa', "a", "read")), HANG)
    message.fill("Hi")
    page.get_by_role("button", name="Send").click()
    expect(log.locator(".call")).to_be_visible()
    page.keyboard.press("Escape")
    expect(log.locator(".bad-text")).to_have_text(["Stopped."])

    mock.answer("cloud", {"error": {"message": "Not now."}}, status=500)
    message.press_sequentially("More\n")
    expect(page.locator("#composer-problem")).to_have_text("Not now.")
    expect(message).to_have_value("More")
    mock.answer("cloud", sse(chunk({"content": "again"})), 0.05, RESET)
    page.keyboard.press("Enter")
    expect(log.locator(".bad-text").nth(1)).to_contain_text("upstream")

    expect(log.locator(".content, .call")).to_have_text(["Hi", "so far", "More", "again"])
    assert [message["content"] for message in mock.received["cloud"][-1].json["messages"]] == ["Hi", "so far", "More"]
    page.route("**/v1/models", lambda route: route.abort())
    page.evaluate("dispatchEvent(new Event('hashchange'))")
    expect(page.locator("#problem")).to_contain_text("The gateway does not answer.")


def test_a_double_click_sends_once(page, server, mock):
    message, log = open_playground(page, server)
    mock.answer("cloud", 0.5, stream("chat"))
    message.fill("Hi")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    expect(page.get_by_label("Result of read")).to_have_count(2)
    assert (len(mock.received["cloud"]), log.locator(".bad-text").count()) == (1, 0)


def test_a_model_that_is_removed_is_not_replaced_in_silence(page, server):
    open_playground(page, server)
    server.configure(upstreams={}, prices={})
    page.evaluate("dispatchEvent(new Event('hashchange'))")
    expect(page.locator("#model-problem")).to_contain_text("“cloud” is no longer available")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    page.locator("#model").select_option("scripted")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_signed_reasoning_goes_back_with_a_tools_result_to_every_provider(page, server, tmp_path):
    tools = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
    signed = ["azure-responses", "claude-4-5", "claude-5", "gemini", "gemini-chat", "vertex", "openrouter"]
    with MockProviders() as providers:
        server.configure(upstreams=providers.upstreams(tmp_path / "key"), prices={})
        sign_in(page, server, tab="playground")
        page.get_by_label("Tools, as JSON").fill(json.dumps(tools))
        for name, backend in BACKENDS.items():
            page.locator("#model").select_option(name)
            page.get_by_role("button", name="New chat").click()
            page.locator("#message").press_sequentially("Go\n")
            page.get_by_label("Result of read").press_sequentially("ok\n")
            expect(page.locator("#transcript .assistant .content").last).to_have_text("Done.")
            if name in signed:
                assert signature_of(backend.provider).encode() in providers.received[name][-1].body, name
        assert providers.refusals == []
