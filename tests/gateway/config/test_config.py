"""The gateway checks its settings, and names the place of a mistake."""

import pickle

import pytest

from gateway import GatewayError
from gateway.config.models import read_models
from gateway.config.reading import read_live_config
from gateway.errors import ConfigError, at_model
from gateway.routing.aliases import ModelNames

CLOUD = {"protocol": "openai-chat", "base_url": "http://h/v1"}


def model(**fields):
    return {"models": [{"name": "chat", "source": "org/model", **fields}]}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"models": [{"name": "chat", "sorce": "x"}]}, "model 'chat': sorce: there is no such setting"),
        ({"models": [{"name": "chat"}]}, "model 'chat': source: it is required"),
        ({"models": [{"source": "x"}]}, "args.models[0].name: it is required"),
        ({"models": {"name": "chat"}}, "args.models: it should be a list"),
        ({"models": model()["models"] * 2}, "model 'chat': name: two models have the same name"),
        (model(name="ingress"), "model 'ingress': name: that is the name of the gateway's own"),
        (model(name="my model"), "model 'my model': name: "),
        (model(device="tpu"), "model 'chat': device: it should be 'auto', 'cpu' or 'gpu'"),
        (model(device="cpu", gpus=0.5), "model 'chat': `gpus` and `accelerator_type` cannot be used"),
        (model(engine={"model": "x"}), "model 'chat': engine.model: it cannot be set here"),
        (model(engine={"max_num_seqs": 0}), "model 'chat': engine.max_num_seqs: it should be a whole number"),
    ],
)
def test_bad_args_name_the_model_and_the_setting(args, message):
    with pytest.raises(ConfigError) as raised:
        read_models(args)
    assert str(raised.value).startswith(message)


def test_an_error_has_its_place_and_its_suggestion_in_another_process_too():
    with pytest.raises(ConfigError) as raised:
        read_models(model(prefill={"min_token": 1}))
    error = pickle.loads(pickle.dumps(raised.value.followed_by("Nothing was changed.")))
    assert error.place == at_model("chat", "prefill", "min_token")
    assert error.code == "unknown_setting"
    assert str(error).splitlines() == [
        "model 'chat': prefill.min_token: there is no such setting (did you mean min_tokens?)",
        "Nothing was changed.",
    ]


def test_ordinary_variations():
    clean = read_models(model(engine={"max_num_seqs": 4}))
    assert read_models(model(engine={"--max-num-seqs": "4", "dtype": None})) == clean
    assert read_models(model(engine=None)) == read_models(model())
    assert read_models(None) == read_models({"models": None}) == []
    assert read_live_config({"aliases": {4.1: "chat"}}, read_models(model())).aliases == {"4.1": "chat"}
    assert read_live_config({"aliases": None}, []) == read_live_config(None, [])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"aliases": {"a": "nope"}}, "'a' points to 'nope'"),
        ({"aliases": {"chat": "chat"}}, "already the name of a model"),
        ({"aliases": {"a": None}}, "aliases.a: it should name one model"),
        ({"aliases": {"a": {"chat": -1}}}, "aliases.a.chat: it should be greater"),
        ({"max_failovers": -1}, "max_failovers: it should be greater than or equal to 0"),
        ({"kees": []}, "kees: there is no such setting"),
        ({"heartbeat_s": 0}, "heartbeat_s"),
        ({"upstreams": {"chat": CLOUD}}, "already the name of a model"),
        ({"upstreams": {"a": CLOUD | {"protocol": "openai"}}}, "upstreams.a.protocol: it should be 'openai-chat'"),
        ({"upstreams": {"a": CLOUD | {"base_url": "h/v1"}}}, "should start with http"),
        ({"upstreams": {"a": CLOUD | {"base_url": "http://h/v1/chat/completions"}}}, "should end before"),
        ({"upstreams": {"a": CLOUD | {"api_key_env": "sk-123"}}}, "not the key itself$"),
        ({"adapters": {"a": {"model": "chat", "source": "x"}}}, "adapters.a.model: 'chat' needs `enable_lora: true`"),
        ({"adapters": {"a": {"model": "b", "source": "x"}}}, "adapters.a.model: 'b' is not a local model"),
        ({"fallbacks": {"chat": ["nope"]}}, "it names 'nope'"),
        ({"fallbacks": {"chat": "chat"}}, "the same model twice"),
    ],
)
def test_bad_live_config(config, message):
    with pytest.raises(ConfigError, match=message):
        read_live_config(config, read_models(model()))


def with_cost_budget(price, **fields):
    key = {"name": "ann", "sha256": "a" * 64, "budget": {"cost": 1, "per": "day"}}
    return read_live_config({"keys": [key], "prices": {"chat": price}}, read_models(model(**fields)))


@pytest.mark.parametrize(("price", "missing"), [({"input": 3}, "output"), ({"output": 3}, "input"), ({}, "input")])
def test_a_cost_budget_needs_a_price_for_input_and_for_output(price, missing):
    with pytest.raises(ConfigError, match=f"needs `{missing}` in the price for 'chat'.* Write `{missing}: 0`"):
        with_cost_budget(price)


def test_output_may_be_free_if_the_price_says_so_or_the_model_makes_none():
    assert with_cost_budget({"input": 3, "output": 0}).price_of("chat").output == 0
    assert with_cost_budget({"input": 3}, task="embed").price_of("chat").output == 0


@pytest.mark.parametrize("order", [1, -1])
def test_exact_name_then_the_most_specific_glob(order):
    aliases = [("*", "a"), ("claude-*", "b"), ("claude-*-haiku", "c"), ("claude-3-haiku", "a"), ("x*[1m]", "c")]
    names = ModelNames("abc", dict(aliases[::order]))
    asked = ["b", "other", "claude-4", "claude-4-haiku", "claude-3-haiku", "x-4[1m]", "x1"]
    assert [names.resolve(name) for name in asked] == ["b", "a", "b", "c", "a", "c", "a"]
    assert names.listed() == ["a", "b", "c", "claude-3-haiku"]


def test_unknown_name():
    with pytest.raises(GatewayError) as raised:
        ModelNames(["a"], {"gpt-*": "a"}).resolve("GPT-4")
    assert raised.value.status == 404
    assert raised.value.code == "model_not_found"
