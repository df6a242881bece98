"""Signing in, the overview, usage and keys."""

import csv
import sqlite3
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from ray.exceptions import ActorDiedError

from gateway.usage.days import day_of
from tests.support.keys import key, secret
from tests.support.protocols import ask
from tests.support.scripted import script
from tests.support.server import free_port
from tests.support.upstream_replies import reply, sse, stream
from tests.usage.conftest import KEYS
from tests.usage.console.conftest import MARKUP, sign_in, tab_to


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
    for name, text in [
        ("Overview", "Nothing has failed"),
        ("Requests", "No request matches"),
        ("Usage", "No usage"),
        ("Playground", "Send a message"),
    ]:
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
    assert download.value.path().read_text().startswith("user,requests")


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


def test_nothing_of_one_key_is_left_for_the_next_after_back(page, server):
    sign_in(page, server, "ada", "playground")
    for field in ("#message", "#system", "#tools"):
        page.locator(field).fill("private")
    page.goto(f"{server.url}/ui")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    page.go_back()
    page.get_by_label("API key").fill(secret("bob"))
    page.keyboard.press("Enter")

    expect(page.locator("#message")).to_be_visible()
    values = page.locator("input, textarea").evaluate_all("fields => fields.map(field => field.value)")
    assert set(values) == {""}
    assert page.locator(":is(input, textarea, select):not([autocomplete=off])").count() == 0


def test_a_key_that_loses_admin_is_told_and_keeps_nothing_of_the_overview(page, server):
    sign_in(page, server)
    expect(page.get_by_role("row", name="scripted")).to_be_visible()
    server.configure(keys=[key("ops")])
    expect(page.locator("#change")).to_contain_text("no longer has “admin: true”")
    expect(page.get_by_role("link")).to_have_text(["Usage", "Playground"])
    expect(page.locator("#models")).to_be_empty()


def test_an_upstream_is_untried_and_then_failing_until_a_request_succeeds(page, server, as_, mock):
    closed = f"127.0.0.1:{free_port()}"
    cloud = server.user_config["upstreams"]["cloud"]
    pool = cloud | {"base_url": [f"http://{closed}/v1", f"http://127.0.0.1:{free_port()}/v1"]}
    server.configure(upstreams={"cloud": cloud, "pool": pool})
    sign_in(page, server)
    upstreams = page.get_by_role("region", name="Upstreams")
    expect(upstreams.locator(".badge")).to_have_text(["untried", "untried"])

    mock.answer("cloud", {}, status=500)
    for name in ("cloud", "pool"):
        ask(as_("ada"), "chat", name)
    expect(upstreams.locator(".badge.bad")).to_have_text(["failing", "failing"])
    expect(upstreams).to_contain_text(f"{closed}: failing")
    assert as_("ada").get("/health").json()["upstreams"] == {"cloud": "failing", "pool": "failing"}

    mock.answer("cloud", stream("chat"))
    ask(as_("ada"), "chat", "cloud", stream=True)
    expect(upstreams.locator(".badge")).to_have_text(["ok", "failing"])


@pytest.mark.parametrize(
    ("body", "answer", "cause"),
    [
        (b"<html>Welcome</html>", {"headers": {"content-type": "text/html"}}, "answered with an HTML page"),
        ({"error": {"message": "Bad key."}}, {"status": 401}, "refused the API key that the gateway has for it"),
        ({"error": "CUDA out of memory on zebra"}, {"status": 500}, 'status 500, and spoke of "CUDA out of memory"'),
        (sse({"error": "zebra: CUDA out of memory"}), {}, 'its reply failed, and spoke of "CUDA out of memory"'),
    ],
    ids=["html", "key", "memory", "memory in a stream"],
)
def test_a_failure_has_its_true_cause_and_backend_also_under_a_fallback(page, server, as_, mock, body, answer, cause):
    mock.answer("cloud", body, **answer)
    assert ask(as_("ada"), "chat", "cloud", "zebra", stream=True).status_code >= 500
    server.configure(fallbacks={"cloud": "scripted"})
    assert ask(as_("bob"), "chat", "cloud", "zebra", stream=True).status_code == 200

    sign_in(page, server)
    failures = page.get_by_role("region", name="Recent failures")
    for name in ("ada", "bob"):
        row = failures.get_by_role("row").filter(has=page.get_by_role("cell", name=name, exact=True))
        expect(row).to_contain_text(cause)
        expect(row).to_contain_text(mock.url("cloud").split("/")[2])
    expect(row).to_contain_text("a fallback")
    expect(failures).not_to_contain_text("zebra")


def test_a_local_model_that_fails_and_recovers(page, server, as_, monkeypatch):
    sign_in(page, server)
    model = page.get_by_role("region", name="Models").get_by_role("row", name="scripted")
    expect(model.locator(".badge")).to_have_text("ready")
    with monkeypatch.context() as patch:
        broken = replace(server.replicas.last["scripted"], ready=0, problem="The engine ran out of memory.")
        patch.setitem(server.replicas.last, "scripted", broken)
        server.handles["scripted"].failures.extend(ActorDiedError() for _ in range(3))
        assert ask(as_("ada"), "chat", "scripted").status_code == 503
        expect(model.locator(".badge.bad")).to_have_text("failed")
        expect(model).to_contain_text("The engine ran out of memory.")

    expect(model.locator(".badge.good")).to_have_text("ready")
    assert ask(as_("ada"), "chat", "scripted", "Again").status_code == 200
    page.get_by_role("region", name="Recent failures").get_by_role("link").click()
    expect(page.locator("#request .events li")).to_contain_text(["replica was lost"] * 2)


def test_the_period_and_the_csv_are_the_commands_and_the_tables(page, server, as_):
    ask(as_("ada"), "chat", "scripted")
    sign_in(page, server, tab="usage")
    page.locator("#usage-time").select_option("7d")
    first_day = day_of(time.time() - 7 * 86400)
    expect(page.locator("#usage-period")).to_have_text(f"From {first_day} until now, in UTC.")
    assert f"from {first_day} 00:00 UTC until now" in as_("ops").get("/admin/usage?since=7d&format=table").text

    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    _, *rows = csv.reader(download.value.path().read_text().splitlines())
    expect(page.locator("#usage-table tbody td")).to_contain_text(rows[0][:4])
    assert len(rows) == 1

    page.locator("#usage-time").select_option(index=5)
    last_month = day_of(time.time() - int(day_of(time.time())[-2:]) * 86400)
    expect(page.locator("#usage-period")).to_contain_text(f"From {last_month[:8]}01 until the end of {last_month}")
    expect(page.locator("#usage-table")).to_contain_text("Nothing to add up")
    page.locator("#usage-time").select_option("dates")
    page.get_by_label("First day").fill("2020-02-03")
    page.locator("#usage-until").fill(day_of(time.time()))
    expect(page.locator("#usage-period")).to_contain_text("From 2020-02-03")
    expect(page.locator("#usage-table")).to_contain_text("ada")


def test_a_budget_that_is_nearly_spent_and_a_store_that_takes_no_writes(page, server, as_, mock):
    server.configure(keys=[*KEYS, key("cy", budget={"tokens": 20_000, "per": "day"})])
    body = reply("chat")[1]
    mock.answer("cloud", body | {"usage": {"prompt_tokens": 19_900, "completion_tokens": 20}})
    assert ask(as_("cy"), "chat", "cloud", max_tokens=20).status_code == 200
    sign_in(page, server, tab="usage")
    expect(page.get_by_role("region", name="Budgets")).to_contain_text("under 1%80")
    expect(page.locator("#usage-incomplete")).to_be_hidden()

    locker = sqlite3.connect(server.service.store.get().file, isolation_level=None)
    locker.execute("BEGIN IMMEDIATE")
    ask(as_("ada"), "chat", "scripted")
    page.get_by_label("Group by").select_option("model")
    expect(page.locator("#usage-incomplete")).to_contain_text("the latest requests are missing")
    locker.execute("ROLLBACK")
