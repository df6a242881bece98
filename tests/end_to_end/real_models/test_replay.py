"""SmolLM2's captured replies are replayed on itself, on itself in bfloat16, and on damaged weights.

The last has a small cache, in which a long prompt evicts another.
"""

import json

import pytest

from tests.support.model_cache import fill_model_cache
from tests.support.one_gpu import GPU_BUILD, sharing_one_gpu
from tests.support.server import Server, short_config
from tests.support.tiny_model import SMOL

TOPICS = ["tides", "bread", "volcanoes", "chess", "bees", "rainbows"]
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def write_damaged(folder):
    """Round each matrix to 31 levels, as a careless quantization would."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    fill_model_cache()
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if "proj" in name:
            step = weight.data.abs().amax(dim=1, keepdim=True) / 15
            weight.data = (weight.data / step).round() * step
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")

    def model(name, source, dtype, cache_bytes=1 << 28):
        engine = {"dtype": dtype, "max_model_len": 1024, "kv_cache_memory_bytes": cache_bytes}
        return {"name": name, "source": source, "chat_template": "raygate:smollm2-tools", "engine": engine}

    models = [
        model("old", SMOL, "float32"),
        model("bfloat16", SMOL, "bfloat16"),
        model("damaged", write_damaged(folder / "damaged"), "float32", 1 << 26),
    ]
    if GPU_BUILD:
        models = sharing_one_gpu(models, [], GPU_BUILD)
    with Server(short_config(*models, capture=True), folder) as server:
        yield server.wait_until_ready()


def ask(sdk, model, messages, **settings):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return sdk.chat.completions.create(model=model, messages=messages, **{"max_tokens": 40} | settings)


@pytest.fixture
def replay(server):
    def run(model, since, *words):
        done = server.command("replay", "--model", model, "--since", str(since), "--captured-on", "old", *words)
        print(done.stdout)
        return done

    return run


def report_in(done):
    report, _ = json.JSONDecoder().raw_decode(done.stdout[done.stdout.index("{") :])
    return report


@pytest.mark.parametrize("temperature", [0, 1])
def test_agreement_falls_with_the_harm_to_the_weights(sdk, replay, temperature):
    replies = [ask(sdk, "old", f"Tell me about {topic}.", temperature=temperature, seed=1) for topic in TOPICS]
    tools = [{"type": "function", "function": WEATHER}]
    ask(
        sdk,
        "old",
        "What is the weather in Paris?",
        tools=tools,
        tool_choice="required",
        temperature=temperature,
        seed=1,
    )
    since = replies[0].created - 0.5

    runs = {
        model: replay(model, since, "--json", "--min-agreement", "0.95") for model in ("old", "bfloat16", "damaged")
    }
    same, rounded, damaged = map(report_in, runs.values())
    assert same["requests"] == same["scored_requests"] == len(TOPICS) + 1
    assert min(same["agreement"], same["tool_call_agreement"]) >= 0.99
    assert 0.95 < rounded["agreement"] <= same["agreement"]
    assert damaged["agreement"] < 0.9
    assert [done.returncode for done in runs.values()] == [0, 0, 1]


def test_a_capture_has_the_ids_and_logprobs_that_the_client_got(server, sdk):
    reply = ask(sdk, "old", "Hi", logprobs=True, max_tokens=5, extra_body={"return_token_ids": True})
    line = json.loads(server.command("captures", "--request", reply._request_id, "--only", "ids").stdout)

    (choice,) = reply.choices
    assert (line["prompt_token_ids"], line["token_ids"]) == (reply.prompt_token_ids, choice.token_ids)
    assert line["logprobs"] == pytest.approx([token.logprob for token in choice.logprobs.content])


def test_a_real_cache_hits_misses_on_a_change_and_evicts(server, sdk, http):
    def turn(system, turns):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "word " * 600}]
        for number in range(turns):
            messages += [{"role": "assistant", "content": f"Go on, {number}."}, {"role": "user", "content": "More."}]
        id = ask(sdk, "damaged", messages, max_tokens=1)._request_id
        return http.get(f"/admin/requests/{id}").json()

    assert turn("Be brief.", 0)["cache_miss"]["reason"] == "new"
    hit = turn("Be brief.", 1)
    assert (hit["cache_miss"], hit["cached_tokens"] > 500) == (None, True)
    assert turn("Be long.", 2)["cache_miss"]["reason"] == "system_changed"
    for word in ("one ", "two "):
        ask(sdk, "damaged", word * 900, max_tokens=1)
    evicted = turn("Be long.", 3)

    assert evicted["cache_miss"]["reason"] == "evicted"
    assert evicted["replica"] == hit["replica"] is not None
    assert max(evicted["phases"], key=evicted["phases"].get) == "prompt_s" or GPU_BUILD
    assert "evicted its blocks" in server.command("request", evicted["id"]).stdout
    assert "system_changed" in server.command("request", "--cache-misses").stdout


def test_an_unchanged_prompt_is_a_hit_for_openais_sdk(sdk):
    request = {"model": "old", "input": "word " * 600, "max_output_tokens": 16}
    first = sdk.responses.create(**request)
    second = sdk.responses.create(**request, prompt_cache_options={"comparison_response_id": first.id})
    assert second.prompt_cache_diagnostics.type == "cache_hit"
