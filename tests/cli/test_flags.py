"""`raygate serve MODEL [flags]`, up to the config that it would serve."""

import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.cli.config.plain_settings import SWITCHES, VALUES, are_plain, read_plain_flags
from deployments.cli.launch.run import checked_flags, names_config_file
from deployments.engine.vllm_arguments import parse_settings
from deployments.engine.vllm_flags import read_flags
from gateway.access.keys import Keyring
from gateway.errors import ConfigError
from tests.cli.calling import raygate


def served(line):
    return checked_flags(shlex.split(line)).read()


def test_a_model_alone_goes_by_its_source():
    file = served("Qwen/Qwen3-8B --port 9000")
    assert file.served_names == ["Qwen/Qwen3-8B"]
    assert file.schema.http_options.port == 9000
    assert file.live.keys is None


@pytest.mark.parametrize(
    "flags",
    [
        "-tp 2 --max-model-len 32k --gpu-memory-utilization=0.8 --no-enable-prefix-caching --revision 12e345",
        "--max_num_seqs 8 --enforce-eager -O1 --quantization fp8 --kv-cache-dtype fp8 --cudagraph-capture-sizes 1 2",
        """--hf-overrides.rope_parameters.factor 4.0 --limit-mm-per-prompt '{"image": 2}' --trust-remote-code""",
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' -cc.mode 0 --seed 7 -dp 2""",
    ],
)
def test_engine_flags_mean_what_they_mean_to_vllm(flags):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    theirs = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(shlex.split(flags))
    (model,) = served(f"org/model {flags}").models
    assert len(model.engine) >= 3
    assert parse_settings(model.engine) == {name: getattr(theirs, name) for name in model.engine}


def test_the_servers_flags_become_the_gateways_settings():
    file = served(
        "--model org/model --served-model-name big large --api-key one two --enable-auto-tool-choice "
        "--tool-call-parser hermes --reasoning-parser qwen3 --enable-lora --lora-modules sql=org/sql --host 0.0.0.0 "
        """--default-chat-template-kwargs '{"enable_thinking": false}' --allowed-origins '["*"]' """
        "--chat-template '{{ messages }}' --uvicorn-log-level warning --chat-template-content-format auto"
    )
    (model,), live = file.models, file.live
    assert model.name == "big"
    assert live.aliases == {"large": "big"}
    assert live.adapters["sql"].source == "org/sql"
    assert model.tool_parser == "hermes"
    assert model.reasoning_parser == "qwen3"
    assert model.chat_template == "{{ messages }}"
    assert model.chat_template_kwargs == {"enable_thinking": False}
    assert live.cors.origins == ["*"]
    assert [Keyring(live.keys).find([secret]).inherits for secret in ("one", "two", "x")] == ["key-1", "key-2", None]


def test_a_keep_alive_interval_of_zero_turns_heartbeats_off():
    assert served("org/model --sse-keep-alive-interval 0").live.heartbeat_s is None


def test_a_key_from_a_flag_is_named_by_its_secret_and_not_by_its_place():
    first, second = (served(f"org/model --api-key {secrets}").live.keys for secrets in ("one two", "three one"))
    assert first[0].name == second[1].name
    assert len({key.name for key in first + second}) == 3


def test_vllms_own_config_file_and_key_variable_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    (path := tmp_path / "vllm.yaml").write_text("model: org/model\nport: 9000\nmax-num-seqs: 4\nenforce-eager: true")
    file = served(f"--config {path} --max-num-seqs 8")
    assert file.models[0].engine == {"max_num_seqs": 8, "enforce_eager": True}
    assert file.schema.http_options.port == 9000
    assert Keyring(file.live.keys).find(["secret"]).admin


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile a.pem", "--ssl-keyfile cannot be used: raygate has no TLS"),
        ("--middleware a.b", "--middleware cannot be used"),
        ("--headless", "--headless cannot be used"),
        ("--data-parallel-rank 1", "--data-parallel-rank cannot be used"),
        ("--max-model-length 5", "--max-model-length: `vllm serve` has no such flag (did you mean --max-model-len?)"),
        ("--max-model-len", "--max-model-len: expected one argument"),
        ("--dtype int3", "--dtype: invalid choice"),
        ("-tp 0", "--tensor-parallel-size: it should be a whole number"),
        ("--tool-call-parser hermse", "--tool-call-parser: vLLM has no parser 'hermse'"),
        ("--port eighty", "--port: it should be a valid integer"),
        ("--lora-modules a=org/a", "--lora-modules: 'org/model' needs --enable-lora"),
        ("--otlp-traces-endpoint collector", "--otlp-traces-endpoint: string should match"),
        ("--served-model-name ingress", "--served-model-name: that is the name of the gateway's own"),
        ("--config nowhere.yaml", "nowhere.yaml"),
        ("--api-key ''", "--api-key: a key cannot be empty"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_by_name(flags, message):
    with pytest.raises(ConfigError) as raised:
        served(f"org/model {flags}")
    assert message in str(raised.value)


def test_the_command_has_a_version_and_tells_a_missing_file_from_a_model():
    assert raygate("--version").stdout.startswith("raygate 0.")
    missing = raygate("serve", "nowhere.yaml")
    assert missing.returncode == 1
    assert missing.stderr == "error: nowhere.yaml: No such file or directory\n"


@settings(max_examples=25)
@given(st.data())
def test_what_is_read_without_vllm_is_what_its_parser_reads(data):
    words = ["org/model"]
    for name in data.draw(st.lists(st.sampled_from([*SWITCHES, *VALUES, "api_key"]), max_size=4)):
        flag = "--" + data.draw(st.sampled_from([name, name.replace("_", "-")]))
        pattern = re.compile(VALUES.get(name, "[a-z]+"), re.ASCII)
        value = data.draw(st.from_regex(pattern, fullmatch=True).filter(lambda text: len(text) < 12))
        words += [flag] if name in SWITCHES else data.draw(st.sampled_from([[flag, value], [f"{flag}={value}"]]))
    read = read_plain_flags(words)
    assert read == read_flags(words)[0]
    engine = {name: value for name, value in read.items() if name not in ("model_tag", "api_key")}
    assert are_plain(engine)
    assert parse_settings(engine).keys() == engine.keys()


@pytest.mark.parametrize(
    "flags",
    [
        "--config={file}",
        "--model=org/model --config={file} -tp=2",
        "--served-model-name=a.b --api-key=k=1 --lora-modules=sql=org/sql --hf-overrides.a.b=1.5 --max_num_seqs=8",
    ],
)
def test_a_value_may_follow_an_equals_sign(flags, tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("max-model-len: 512\n")
    words = shlex.split(flags.format(file=file))
    model = [] if "--model" in flags else ["org/model"]
    apart = [half for word in words for half in word.split("=", 1)]
    given, _ = read_flags([*model, *words])
    assert given == read_flags([*model, *apart])[0]
    assert ("max_model_len" in given) == ("--config" in flags)


def test_a_first_flag_that_names_a_yaml_file_is_no_config_of_ours():
    assert names_config_file("vllm.yaml")
    assert not names_config_file("--config=vllm.yaml")


def test_a_mistake_that_the_child_process_finds_is_reported_under_its_flag():
    refused = raygate("serve", "org/model", "--port", "0")
    assert refused.stderr == "error: --port: it should be greater than or equal to 1\n"
