"""Sources, tokens and the choice of files, with the hub's real client."""

import json
import os
import pickle
from pathlib import Path

import pytest

from deployments.cli.changes.deploy import _with_secrets_masked
from deployments.cli.models.checks import check_models
from deployments.cli.models.download import fetch
from gateway.config import sources
from gateway.config.models import read_models
from gateway.config.reading import read_live_config
from gateway.errors import ConfigError
from tests.support.mock_hub import TOKEN
from tests.support.serve_files import file_with, read_file

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
MISTRAL = ["params.json", "tekken.json", "tokenizer.model.v3", "model.safetensors.index.json"]
PLAIN = ["config.json", "model.safetensors", "tokenizer.json"]


def repo(*names):
    return {name: name.encode() for name in names}


def model(source="org/model", **engine):
    return {"name": "chat", "source": source, "engine": engine}


def failure(folder, *models):
    with pytest.raises(ConfigError) as raised:
        fetch(file_with(folder, *models))
    return str(raised.value)


@pytest.mark.parametrize(
    ("engine", "fetched", "left"),
    [
        ({}, [*MISTRAL, "consolidated.safetensors"], SHARDS),
        ({"config_format": "hf"}, [*MISTRAL, "consolidated.safetensors"], SHARDS),
        ({"load_format": "mistral"}, [*MISTRAL, "consolidated.safetensors"], SHARDS),
        ({"load-format": "HF"}, [*MISTRAL, *SHARDS], ["consolidated.safetensors"]),
        ({"load_format": "safetensors"}, [*MISTRAL, *SHARDS], ["consolidated.safetensors"]),
        ({"load_format": "dummy"}, MISTRAL, [*SHARDS, "consolidated.safetensors"]),
        (
            {},
            ["chat_template.jinja", *SHARDS],
            ["original/model.safetensors", "original/dtypes.json", "metal/model.bin"],
        ),
        ({}, SHARDS, ["original/consolidated.00.pth", "original/params.json", "original/tokenizer.model"]),
        ({}, ["tiktoken.model", "tokenization_kimi.py", *SHARDS], ["figures/banner.png", "README.md"]),
        ({}, ["pytorch_model.bin", "vocab.txt"], ["tf_model.h5", "openvino/openvino_model.bin"]),
        ({}, ["model.safetensors", "1_Pooling/config.json", "2_Dense/model.safetensors"], ["pytorch_model.bin"]),
        ({}, ["model.safetensors", "additional_chat_templates/tool_use.jinja", "odd[1].json"], ["q4.gguf"]),
    ],
)
def test_the_weights_come_once_in_the_format_that_vllm_loads(hub, tmp_path, engine, fetched, left):
    hub.repos["org/model"] = repo("config.json", *fetched, *left)
    for _ in range(2):
        fetch(file_with(tmp_path, model(hf_token=TOKEN, **engine)))
    assert hub.files_sent("org/model") == sorted(["config.json", *fetched])


@pytest.mark.parametrize(
    ("engine", "place"),
    [
        ({}, "variable"),
        ({}, "login"),
        ({"hf_token": True}, "variable"),
        ({"hf_token": "true"}, "login"),
        ({"hf_token": TOKEN}, None),
        ({"--hf-token": f" {TOKEN}\n"}, None),
    ],
)
def test_the_token_and_the_folder_reach_every_download(hub, tmp_path, capsys, engine, place):
    hub.repos = {f"org/{name}": repo(*PLAIN) for name in ("model", "words", "draft")}
    hub.repos["org/lora"] = repo("adapter_config.json", "adapter_model.safetensors", "optimizer.pt")
    os.environ["HOME"] = str(tmp_path)
    if place == "variable":
        os.environ["HF_TOKEN"] = TOKEN
    if place == "login":
        (tmp_path / "token").write_text(TOKEN)
    draft = {"model": "org/draft", "revision": 2024, "num_speculative_tokens": 2}
    engine = engine | {"download-dir": "~/models", "tokenizer": "org/words", "enable_lora": True}
    engine["speculative_config"] = json.dumps(draft) if place else draft
    ingress = {"name": "ingress", "user_config": {"adapters": {"poet": {"model": "chat", "source": "org/lora"}}}}
    fetch(file_with(tmp_path, model(**engine), deployments=[ingress]))
    assert {name: hub.files_sent(name) for name in hub.repos} == {
        "org/model": PLAIN,
        "org/words": ["config.json", "tokenizer.json"],
        "org/draft": PLAIN,
        "org/lora": ["adapter_config.json", "adapter_model.safetensors"],
    }
    assert len(list(tmp_path.glob("models/models--*"))) == 4
    assert not (tmp_path / "cache").exists()
    assert (tmp_path / "models/models--org--draft/refs/2024").exists()
    assert TOKEN not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (model(), "not a public model on the hub. A private one needs a token"),
        (model(hf_token="hf_wrong"), "does not show it to this token"),
        (model(hf_token=True), "engine.hf_token: it is true, but no token was found"),
        (model("org/gated"), "'org/gated' is gated. Accept its terms"),
        (model(hf_token=TOKEN, revision="v9"), "has no revision 'v9'"),
        (model(hf_token=TOKEN, tokenizer="org/typo"), "model 'chat': engine.tokenizer: 'org/typo'"),
        (model("org/model-GGUF", hf_token=TOKEN), "GGUF cannot be loaded"),
        (model(hf_token=TOKEN, load_format="mistral"), "vLLM would look for consolidated*.safetensors"),
        (model("my model"), "'my model' is not a folder"),
    ],
)
def test_a_refusal_is_explained_before_any_download(hub, tmp_path, given, message):
    hub.repos = {"org/model": repo(*PLAIN), "org/gated": repo(*PLAIN), "org/model-GGUF": repo("config.json", "q4.gguf")}
    said = failure(tmp_path, model(hf_token=TOKEN) | {"name": "good"}, given)
    assert message in said, said
    assert not ("hf_wrong" in said or TOKEN in said), said
    assert hub.downloads == [], said


def test_an_adapter_that_is_not_there_does_not_stop_its_model(hub, tmp_path, capsys):
    hub.repos["org/model"] = repo(*PLAIN)
    ingress = {"name": "ingress", "user_config": {"adapters": {"poet": {"model": "chat", "source": "org/typo"}}}}
    fetch(file_with(tmp_path, model(hf_token=TOKEN, enable_lora=True), deployments=[ingress]))
    assert "Warning: user_config.adapters.poet.source: 'org/typo'" in capsys.readouterr().out
    assert hub.files_sent("org/model") == PLAIN


def test_with_the_hub_down_only_a_whole_download_serves(hub, tmp_path, capsys):
    hub.repos["org/model"] = repo("config.json", *SHARDS)
    given = model(hf_token=TOKEN, download_dir=str(tmp_path / "models"))
    fetch(file_with(tmp_path, given))
    hub.is_down = True
    fetch(file_with(tmp_path, given))
    assert "using the cached org/model" in capsys.readouterr().out
    assert os.environ["HF_HUB_OFFLINE"] == "1"
    next(tmp_path.glob(f"models/*/snapshots/*/{SHARDS[1]}")).unlink()
    said = failure(tmp_path, given)
    assert "the cache lacks some or all of it" in said, said
    assert "quotes Bearer ***" in said, said


def test_the_arguments_that_serve_logs_hide_the_token_and_still_hold_it(tmp_path):
    file = file_with(tmp_path, model(**{"hf-token": TOKEN}), {"name": "bare", "source": "org/model"})
    args = pickle.loads(pickle.dumps(_with_secrets_masked(file.apps["raygate"])))["args"]
    assert TOKEN not in f"{args}"
    assert read_models(args)[0].hub_options["token"] == TOKEN
    assert args == file.apps["raygate"]["args"]


def test_a_syntax_error_does_not_quote_the_token(tmp_path):
    (tmp_path / "serve.yaml").write_text("engine: {hf_token: hf_secret]")
    with pytest.raises(ConfigError, match="line 1, column 29") as raised:
        read_file(tmp_path / "serve.yaml")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("s3://bucket/model", "s3:// cannot be loaded"),
        ("GS://bucket/model", "gs:// cannot be loaded"),
        ("https://me:secret@example.com/model", "https:// cannot be loaded"),
        ("file:///models/a", "Write the folder's path alone"),
        ("https://huggingface.co/Qwen/Qwen3-8B/tree/main", "Write the id alone: Qwen/Qwen3-8B"),
        ("hf://Qwen/Qwen3-8B", "Write the id alone: Qwen/Qwen3-8B"),
        ("/models/qwen-Q4_K_M.GGUF", "GGUF cannot be loaded"),
        ("unsloth/Qwen3-8B-GGUF:Q4_K_M", "GGUF cannot be loaded"),
        ("llama3.2:3b", "GGUF cannot be loaded"),
        ("/models/a/model.safetensors", "Name the folder"),
    ],
)
def test_a_kind_of_source_that_cannot_be_loaded_is_refused_by_name(tmp_path, source, message):
    base = read_models({"models": [model(enable_lora=True)]})
    for where, read in {
        "model 'chat': source: ": lambda: read_models({"models": [model(source)]}),  # as plain `serve run` does
        "poet.source: ": lambda: read_live_config({"adapters": {"poet": {"model": "chat", "source": source}}}, base),
        "model 'chat': engine.tokenizer: ": lambda: check_models(file_with(tmp_path, model(tokenizer=source))),
    }.items():
        with pytest.raises(ConfigError) as raised:
            read()
        assert where in str(raised.value), raised.value
        assert message in str(raised.value), raised.value
        assert "secret" not in str(raised.value)


def test_sources_that_only_look_like_those_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("run:3", "export.gguf"):
        Path(folder).mkdir()
    kept = ["run:3", "export.gguf", "gpt2", "org/bert.pt", "/on/other/nodes/2026-01-01T10:00"]
    assert [sources.read_source(source) for source in kept] == kept


def test_object_storage_is_left_to_vllm_where_its_reader_is_installed(tmp_path, monkeypatch):
    (tmp_path / "runai_model_streamer.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    check_models(file := file_with(tmp_path, model("s3://bucket/model", tokenizer="org/words")))
    assert file.models[0].source == "s3://bucket/model"
    with pytest.raises(ConfigError, match="only weights can be loaded from object storage"):
        check_models(file_with(tmp_path, model("s3://bucket/model")))


def test_a_mirror_that_lists_only_branches_gives_the_same_files(hub, tmp_path):
    hub.repos["org/model"], hub.lists_commits = repo(*PLAIN, "README.md"), False
    for _ in range(2):
        fetch(file_with(tmp_path, model(hf_token=TOKEN)))
    assert hub.files_sent("org/model") == PLAIN
