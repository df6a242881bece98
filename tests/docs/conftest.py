"""One gateway in this process has every model that the manual's examples name."""

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from tests.support.in_process import InProcessGateway
from tests.support.speech import WHISPER
from tests.support.tiny_model import SMOL, write_tiny_model


def write_code_and_rerank_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], special_tokens=True)
    separator = [(tokenizer.eos_token, tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A", f"$A {tokenizer.eos_token} $B", separator)
    write_tiny_model(folder, tokenizer)


@pytest.fixture(scope="package")
def server(tmp_path_factory, running_mock):
    folder = tmp_path_factory.mktemp("model")
    write_code_and_rerank_model(folder)
    common = {"device": "cpu", "engine": {"max_model_len": 2048}}
    models = [
        common | {"name": "chat", "source": SMOL, "chat_template": "raygate:smollm2-tools"},
        common | {"name": "embed", "source": SMOL, "task": "embed"},
        common | {"name": "coder", "source": str(folder)},
        common | {"name": "rerank", "source": str(folder), "task": "rerank"},
        common | {"name": "whisper", "source": WHISPER},
    ]
    # The scripted engine takes no images, so an upstream stands in for the vision model too.
    upstream = {"protocol": "openai-chat", "base_url": running_mock.url("docs")}
    config = {"upstreams": {"llama": upstream, "vision": upstream}}
    with InProcessGateway(models, config, tmp_path_factory.mktemp("docs")) as server:
        yield server
