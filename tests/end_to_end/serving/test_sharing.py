"""Several keys on real vLLM."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.keys import bearer, key
from tests.support.metrics import QUERIES, scrape, selects
from tests.support.mock_upstream import MockUpstream
from tests.support.protocols import ask
from tests.support.server import eventually, free_port
from tests.support.upstream_replies import DONE, chunk, sse

KEYS = [key("ann"), key("bob")]


def completion(http, name, **fields):
    return http.post(
        "/v1/completions", json={"model": "thinker", "prompt": "a", "max_tokens": 1} | fields, headers=bearer(name)
    )


def test_another_keys_request_goes_ahead_of_a_flood(http, set_user_config, probe):
    set_user_config(keys=KEYS)
    with ThreadPoolExecutor(96) as pool:
        flood = [
            pool.submit(completion, http, "ann", max_tokens=200, ignore_eos=True, temperature=0) for _ in range(96)
        ]
        eventually(lambda: probe("thinker")["running"] >= 48)
        done_before = sum(each.done() for each in flood)
        assert completion(http, "bob").status_code == 200
        ahead = sum(each.done() for each in flood) - done_before
    assert ahead <= 32
    assert {each.result().status_code for each in flood} == {200}


@pytest.mark.parametrize(
    "outputs",
    [{"choice": [f"{number}x{number}" for number in range(200_000)]}, {"grammar": "root ::= " + "(" * 10**6}],
    ids=["slow", "deep"],
)
def test_a_costly_grammar_is_refused_and_harms_nothing(http, set_user_config, probe, outputs):
    set_user_config(limits={"grammar_s": 1})
    pid = probe("thinker")["pid"]
    assert completion(http, "ann", structured_outputs=outputs).status_code == 400
    assert completion(http, "ann", structured_outputs={"choice": ["7"]}).json()["choices"][0]["text"] == "7"
    assert probe("thinker")["pid"] == pid


def test_metrics_count_by_key_with_bounded_labels_and_feed_the_dashboard(http, set_user_config):
    with MockUpstream() as mock:
        mock.answer("up", sse(chunk({"content": "a"})) + DONE)
        urls = {"up": mock.url("up"), "down": f"http://127.0.0.1:{free_port()}"}
        upstreams = {name: {"protocol": "openai-chat", "base_url": url} for name, url in urls.items()}
        set_user_config(keys=[key("dan"), key("eve")], upstreams=upstreams, fallbacks={"down": "up"})
        http.headers.update(bearer("dan"))
        assert ask(http, "chat", "down", stream=True).status_code == 200
    for name in ("thinker", "claude-made-up", "made-up"):
        completion(http, "dan", model=name, prompt=[7] * 9, max_tokens=5, ignore_eos=True)
    for _ in range(2):  # the second finds its prompt in the cache
        assert completion(http, "eve", prompt=[7] * 300).status_code == 200

    def counted():
        samples = scrape()
        own = [each for each in samples if each.labels.get("key") == "dan" and each.name.endswith("tokens_total")]
        tokens = {each.labels["type"]: each.value for each in own if each.labels["model"] == "thinker"}
        return tokens == {"prompt": 9, "output": 5} and samples

    samples = eventually(counted, timeout=60, period=1)
    assert "made-up" not in str(samples)

    def has_every_panel():
        exported = scrape()
        # The test that kills a replica checks the query of failovers.
        return all(selects(query, exported) for query in QUERIES if "failovers" not in query)

    eventually(has_every_panel, timeout=60, period=1)
    assert not selects(QUERIES[0].replace("outcome", "outcomes"), samples)
