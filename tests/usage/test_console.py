"""The console, in a real Chromium."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.keys import key, secret
from tests.support.mock_upstream import HANG, RESET
from tests.support.protocols import ask
from tests.support.scripted import script
from tests.support.upstream_replies import TEXT, THOUGHT, chunk, sse, stream
from tests.usage.conftest import KEYS

MARKUP = "<img src=x onerror=alert(1)><b id=bold>it's</b>"
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed, so the console was not tested")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, server):
    """It fails the test on a script's error, and on a request to any other server."""
    server.service.accounting.traffic.__init__()
    server.service.catalog.activities.clear()
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: server.url in request.url or problems.append(request.url))
        yield page
    assert problems == []


def sign_in(page, server, name="ops", tab=""):
    page.goto(f"{server.url}/ui#{tab}")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{secret(name)}\n")


def tab_to(page, target):
    for _ in range(30):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError("the keyboard does not reach it")


def open_playground(page, server):
    sign_in(page, server, tab="playground")
    page.locator("#model").select_option("cloud")
    return page.locator("#message"), page.get_by_role("log")


def test_a_key_decides_what_is_shown(page, server):
    sign_in(page, server, "stranger")
    expect(page.locator("#sign-in")).to_contain_text("The API key is not valid.")
    page.keyboard.type(f"{secret('ada')}\n")
    expect(page.get_by_role("link")).to_have_text(["Usage", "Playground"])
    page.get_by_role("link", name="Playground").click()
    page.locator("#message").fill("private")
    server.configure(keys=[key("ada", expires="2020-01-01"), key("bob")])
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#sign-in")).to_contain_text("The API key expired")
    expect(page.locator("#message")).to_have_value("")
    page.keyboard.type(f"{secret('bob')}\n")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(245, 246, 249)"), ("dark", "rgb(15, 17, 23)")])
def test_every_page_fits_a_phone_and_explains_that_it_has_no_data(page, server, scheme, background):
    server.run(server.service.configure({name: value for name, value in server.user_config.items() if name != "keys"}))
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"{server.url}/ui/")
    for name, text in [("Overview", "Nothing has failed"), ("Usage", "No usage"), ("Playground", "Send a message")]:
        tab_to(page, page.get_by_role("link", name=name))
        page.keyboard.press("Enter")
        expect(page.get_by_text(text)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert not {"NaN", "undefined", "null"} & {*page.inner_text("main").split()}
    expect(page.locator("body")).to_have_css("background-color", background)


def test_it_shows_traffic_failures_usage_and_budgets_as_text(page, server, as_, mock):
    server.configure(keys=[*KEYS, key("team", budget={"tokens": 100, "per": "day"})])
    sign_in(page, server)
    expect(page.get_by_role("row", name="scripted")).to_contain_text("ready")
    mock.answer("cloud", stream("chat"))
    request = {"model": "cloud", "messages": [{"role": "user", "content": "a"}], "stream": True, "user": MARKUP}
    for _ in range(3):
        as_("team").post("/v1/chat/completions", json=request, headers={"x-request-id": MARKUP})
    ask(as_("ada"), "chat", "scripted", script("a", then="raise"))
    failures = page.get_by_role("region", name="Recent failures")
    expect(failures.get_by_role("row", name="spent its budget")).to_contain_text(f"request {MARKUP}2")
    expect(failures.get_by_role("row", name="scripted")).to_contain_text("500")
    expect(page.locator(".tile", has_text="Cache hits").locator("strong")).not_to_have_text("–")
    page.get_by_role("link", name="Usage").click()
    expect(page.locator(".legend li")).to_have_text(["team", "ada"])
    expect(page.get_by_role("region", name="Budgets")).to_contain_text("120 of 100 tokens a day")
    page.get_by_label("Group by").select_option("user")
    expect(page.locator(".legend li").first).to_have_text(MARKUP)
    heights = page.locator(".chart rect").evaluate_all("bars => bars.map(bar => bar.height.baseVal.value)")
    assert (len(heights), heights[0] > heights[1] > 0, page.locator("#bold").count()) == (2, True, 0)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.path().read_text().startswith("day,user,requests")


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
    page.keyboard.type("one")
    page.keyboard.press("Tab")
    page.keyboard.type("two\n")
    expect(message).to_be_focused()
    expect(log.locator(".assistant").last).to_contain_text(f"{MARKUP}100 input and 20 output tokens")
    command = page.get_by_role("region", name="curl command").inner_text()
    variables = {"PATH": os.environ["PATH"], "RAYGATE_KEY": secret("ada")}
    subprocess.run(["sh", "-c", command], env=variables, capture_output=True, check=True)
    _, sent, by_curl = (json.loads(each.body) for each in mock.received["cloud"])
    assert (by_curl, secret("ops") in command, page.locator("#bold").count()) == (sent, False, 0)
    assert [each["content"] for each in sent["messages"]] == [f"{MARKUP} $HOME", TEXT, "one", "two"]
    assert sent["tools"][0]["function"]["name"] == "get_weather"


def test_a_reply_that_is_stopped_or_fails_says_so(page, server, mock):
    message, log = open_playground(page, server)
    mock.answer("cloud", sse(chunk({"content": "so far"})), HANG)
    message.press_sequentially("Hi\n")
    expect(log).to_contain_text("so far")
    page.keyboard.press("Escape")
    expect(log.locator(".bad-text")).to_have_text(["Stopped."])
    expect(message).to_have_value("Hi")
    mock.answer("cloud", sse(chunk({"content": "again"})), 0.05, RESET)
    page.keyboard.press("Enter")
    expect(log.locator(".bad-text").nth(1)).to_contain_text("upstream")
    page.route("**/v1/models", lambda route: route.abort())
    page.evaluate("dispatchEvent(new Event('hashchange'))")
    expect(page.locator("#problem")).to_contain_text("The gateway does not answer.")


def test_an_admin_creates_rotates_and_revokes_a_key(page, server, as_):
    def status_for(made):
        return as_("ops").get("/v1/models", headers={"authorization": f"Bearer {made}"}).status_code

    def take_secret():
        expect(page.locator("#secret")).to_contain_text("rg-")
        made = page.locator("#secret").inner_text()
        page.get_by_role("button", name="Done").click()
        expect(page.locator("#secret")).to_be_empty()
        return made

    server.configure(teams=[{"name": "search", "budget": {"tokens": 900, "per": "day"}}])
    page.set_viewport_size({"width": 340, "height": 700})
    sign_in(page, server, tab="keys")
    keys = page.get_by_role("region", name="All keys")
    expect(keys.get_by_role("row", name="ops")).to_contain_text("In the config file")
    page.locator("#new-name").fill("cy")
    page.locator("#new-team").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#new-key-problem")).to_contain_text(f"'{MARKUP}' is not a team")
    page.locator("#new-team").fill("search")
    page.locator("#new-models").fill("cloud, scripted")
    page.locator("#new-budget").fill("20")
    page.keyboard.press("Enter")
    first = take_secret()
    expect(keys.get_by_role("row", name="search")).to_contain_text("20 in cost a month")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    page.get_by_role("button", name="Rotate cy").click()
    page.get_by_label("The old one stops").select_option("1h")
    page.get_by_role("dialog").get_by_role("button", name="Rotate").click()
    second = take_secret()
    assert [status_for(first), status_for(second)] == [200, 200]

    page.get_by_role("button", name="Revoke cy").click()
    page.get_by_role("dialog").get_by_role("button", name="Revoke").click()
    expect(page.get_by_role("region", name="Recent changes").get_by_role("row", name="revoke")).to_contain_text("ops")
    expect(keys).not_to_contain_text("search")
    assert [status_for(first), status_for(second)] == [401, 401]
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("region", name="Budgets")).to_contain_text("Team search")
