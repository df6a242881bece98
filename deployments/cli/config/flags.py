"""This module turns the words of `raygate serve MODEL [flags]` into the short config that means the same."""

import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import orjson

from deployments.cli.config.explain import place_in_short_config
from deployments.cli.config.file import ConfigFile
from deployments.cli.config.plain_settings import SWITCHES, VALUES, read_plain_flags
from deployments.cli.vllm_import import importing_vllm
from gateway.access.keys import digest_of, key_of_flag
from gateway.errors import ConfigError, Place, Steps, at_setting

# Flags go by the names that argparse gives them. These two tables have the setting that each stands for.
MODEL_FLAGS = {
    "served_model_name": "name",
    "chat_template": "chat_template",
    "default_chat_template_kwargs": "chat_template_kwargs",
    "tool_call_parser": "tool_parser",
    "reasoning_parser": "reasoning_parser",
}
GATEWAY_FLAGS: dict[str, Steps] = {
    "host": ("host",),
    "port": ("port",),
    "api_key": ("keys",),
    "lora_modules": ("adapters",),
    "allowed_origins": ("cors", "origins"),
    "allowed_media_domains": ("images", "hosts"),
    "otlp_traces_endpoint": ("tracing", "endpoint"),
    "sse_keep_alive_interval": ("heartbeat_s",),
}
# These two have the flags under the reason.
NO_EFFECT = {
    "raygate always behaves this way": (
        "enable_auto_tool_choice",
        "enable_prompt_tokens_details",
        "enable_request_id_headers",
        "enable_tokenizer_info_endpoint",
        "disable_fastapi_docs",
    ),
    "they tune a log that raygate does not write": (
        "uvicorn_log_level",
        "disable_uvicorn_access_log",
        "disable_access_log_for_endpoints",
        "max_log_len",
    ),
}
REFUSED = {
    "raygate has no TLS, so put a proxy in front of it": ("ssl_*", "enable_ssl_refresh"),
    "set `ingress: {num_replicas: N}` in a config file": ("api_server_count",),
    "Ray places a replica's workers, on one node or on several": (
        "headless",
        "nnodes",
        "node_rank",
        "master_*",
        "data_parallel_*",
    ),
    "raygate reads no image from a file": ("allowed_local_media_path",),
    "raygate logs no prompt or reply": ("enable_log_outputs", "enable_log_requests"),
    "the engine needs its tokenizer for end tokens and grammars": ("skip_tokenizer_init",),
    "raygate finds the format from the template": ("chat_template_content_format",),
    "raygate loads no parser plugins": ("tool_parser_plugin", "reasoning_parser_plugin"),
}
NEVER_REFUSED = ("data_parallel_size", "data_parallel_backend")


def config_of(words: list[str]) -> ConfigFile:
    """Return the config for a model and its flags. This imports vLLM, unless all of the flags are common ones."""
    given = read_plain_flags(words)
    if given is not None:
        return ConfigFile(_short_config(given, {*SWITCHES, *VALUES}))

    with importing_vllm():
        from deployments.engine.vllm_arguments import engine_setting_names
        from deployments.engine.vllm_flags import read_flags

        given, defaults = read_flags(words)
        engine_names = engine_setting_names()
    return ConfigFile(_short_config(_flags_that_count(given, defaults, engine_names), engine_names))


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def under_its_flag(error: ConfigError) -> ConfigError:
    """Return an error in the short config under the name of the flag that caused it."""
    place = place_in_short_config(error.place)
    flag = _flag_for(place)
    if flag:
        return error.moved_to(at_setting(as_flag(flag)))
    if place.kind == "model":  # there is only one, so its name says nothing
        return error.moved_to(at_setting(*place.steps))
    return error.moved_to(place)


def _flag_for(place: Place) -> str | None:
    if place.kind != "model":
        for flag, steps in GATEWAY_FLAGS.items():
            if place.steps[: len(steps)] == steps:
                return flag
        return None

    if len(place.steps) > 1 and place.steps[0] == "engine":
        return str(place.steps[1])
    for flag, setting in MODEL_FLAGS.items():
        if place.steps[:1] == (setting,):
            return flag
    return None


def _flags_that_count(given: dict[str, Any], defaults: dict[str, Any], engine_names: set[str]) -> dict[str, Any]:
    """Leave out the flags that change nothing, and refuse those that cannot be obeyed."""
    kept = {}
    for name, value in given.items():
        if _reason_in(NO_EFFECT, name):
            continue
        refusal = None
        if name not in NEVER_REFUSED:
            refusal = _reason_in(REFUSED, name)

        # These count even at vLLM's default, since raygate's may be another.
        has_own_default = name in engine_names or name == "sse_keep_alive_interval"
        is_default = str(value) == str(defaults.get(name))
        if is_default and (refusal or not has_own_default):
            continue
        if refusal:
            raise ConfigError(f"{as_flag(name)} cannot be used: {refusal}")
        kept[name] = value
    return kept


def _reason_in(table: dict[str, tuple[str, ...]], name: str) -> str | None:
    for reason, patterns in table.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return reason
    return None


def _short_config(given: dict[str, Any], engine_names: Collection[str]) -> dict[str, Any]:
    """Return the config. Each step takes its flags out of `given`, and what is left is for the engine."""
    named_by_flag = given.pop("model", None)
    source = given.pop("model_tag", named_by_flag)
    if not source:
        raise ConfigError("name a model or a config file, as in: raygate serve Qwen/Qwen3-8B")

    name, *aliases = given.pop("served_model_name", None) or [source]
    model = {"name": name, "source": source}
    for flag, setting in MODEL_FLAGS.items():
        if flag in given:
            model[setting] = given.pop(flag)

    config = {"models": [model], "aliases": {alias: name for alias in aliases if alias != name}}
    config |= _take_gateway_settings(given, name)
    for flag in given:
        if flag not in engine_names:
            raise ConfigError(f"{as_flag(flag)} cannot be used: it sets up vLLM's own server, which raygate replaces")
    if "adapters" in config and not given.get("enable_lora"):
        raise ConfigError(f"--lora-modules: '{name}' needs --enable-lora")
    model["engine"] = given
    return config


def _take_gateway_settings(given: dict[str, Any], model: str) -> dict[str, Any]:
    flags = {flag: given.pop(flag, None) for flag in GATEWAY_FLAGS}
    if not flags["api_key"] and os.environ.get("VLLM_API_KEY"):
        flags["api_key"] = [os.environ["VLLM_API_KEY"]]

    config: dict[str, Any] = {}
    if flags["host"] is not None:
        config["host"] = flags["host"]
    if flags["port"] is not None:
        config["port"] = flags["port"]
    if flags["api_key"]:
        config["keys"] = _keys_of(flags["api_key"])
    if flags["lora_modules"]:
        config["adapters"] = {lora["name"]: {"model": model, "source": lora["path"]} for lora in flags["lora_modules"]}
    if flags["allowed_origins"]:
        config["cors"] = {"origins": _origins_in(flags["allowed_origins"])}
    if flags["allowed_media_domains"]:
        config["images"] = {"hosts": flags["allowed_media_domains"]}
    if flags["otlp_traces_endpoint"]:
        config["tracing"] = {"endpoint": flags["otlp_traces_endpoint"]}
    if str(flags["sse_keep_alive_interval"]) == "0":
        config["heartbeat_s"] = None
    elif flags["sse_keep_alive_interval"] is not None:
        config["heartbeat_s"] = flags["sse_keep_alive_interval"]
    return config


def _keys_of(secrets: list[str]) -> list[dict[str, Any]]:
    if not all(secret.strip() for secret in secrets):  # as from a variable that is not set
        raise ConfigError("--api-key: a key cannot be empty")
    digests = dict.fromkeys(digest_of(secret.strip()) for secret in secrets)
    return [key_of_flag(digest, number) for number, digest in enumerate(digests, 1)]


def _origins_in(text: Any) -> Any:
    try:
        return orjson.loads(text)
    except (orjson.JSONDecodeError, TypeError):
        raise ConfigError('--allowed-origins: it should be a JSON list, such as ["https://a.example"]') from None
