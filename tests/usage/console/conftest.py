"""The console, in a real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.keys import secret

MARKUP = "<img src=x onerror=alert(1)><b id=bold>it's</b>"
expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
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
    server.configure(upstreams={}, prices={})  # so that none remembers an earlier test
    server.configure()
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
