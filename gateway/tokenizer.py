"""This module loads a model's tokenizer."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import orjson
from platformdirs import user_cache_path

from gateway.config.models import ModelSpec
from gateway.errors import ConfigError
from gateway.hub_files import find_file
from gateway.preprocess.long_texts import encode_in_slices
from gateway.tiktoken_files import is_tiktoken, load_tiktoken

# This is one of transformers' tokenizers. Naming the class would cost every process the import.
Tokenizer: TypeAlias = Any
# The files of these types of model name a class that would split text wrongly. vLLM sets it aside too.
MISNAMED_TOKENIZERS = ("step3p7", "step5", "step5_vl", "unlimited-ocr", "unlimited_ocr")


@cache
def _load(source: str, trust_remote_code: bool = False, **hub_options: Any) -> Tokenizer:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if is_tiktoken(source, **hub_options):
        return load_tiktoken(source, **hub_options)
    if _model_type(source, hub_options) in MISNAMED_TOKENIZERS:
        return PreTrainedTokenizerFast.from_pretrained(source, **hub_options)

    # With this flag, a tokenizer in Mistral's own format is converted to a fast tokenizer, with the same ids.
    tokenizer = AutoTokenizer.from_pretrained(
        source, mistral_format=False, trust_remote_code=trust_remote_code, **hub_options
    )
    if tokenizer.eos_token is None and {"[INST]", "</s>"} <= tokenizer.get_added_vocab().keys():
        tokenizer.eos_token = "</s>"  # Mistral's tekken.json alone does not name it
    return tokenizer


def _model_type(source: str, hub_options: dict[str, Any]) -> object:
    file = find_file(source, "config.json", **hub_options)
    if file is None:
        return None
    return json.loads(file.read_bytes()).get("model_type")  # unlike orjson, it takes `Infinity`


def forget_tokenizers() -> None:
    """Empty the cache, so that a source whose files have changed is read again."""
    _load.cache_clear()


def as_tokenizer(tokenizer: str | os.PathLike[str] | Tokenizer) -> Tokenizer:
    """Return the tokenizer for a hub id, a folder or a loaded tokenizer. Each source is read once in a process."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load(os.fspath(tokenizer))
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(f"{type(tokenizer).__name__} is not a fast tokenizer: the model needs a tokenizer.json")
    return tokenizer


def tokenizer_of(model: ModelSpec) -> Tokenizer:
    """Return the tokenizer that the model's engine uses."""
    options = {"trust_remote_code": model.trusts_remote_code} | tokenizer_hub_options(model)
    # The defaults are left out, so that the cache has one entry for a source.
    options = {name: value for name, value in options.items() if value}
    return as_tokenizer(_load(model.tokenizer_source, **options))


def tokenizer_hub_options(model: ModelSpec) -> dict[str, Any]:
    return {"revision": model.tokenizer_revision} | model.hub_options


def converted_for_engine(model: ModelSpec) -> str | None:
    """Save a tiktoken model's converted tokenizer for vLLM, which would have to run its code. Return the folder."""
    if model.trusts_remote_code or not is_tiktoken(model.tokenizer_source, **tokenizer_hub_options(model)):
        return None

    tokenizer = tokenizer_of(model)
    folder = user_cache_path("raygate", ensure_exists=True) / f"tokenizer-{fingerprint(tokenizer)[:16]}"
    with TemporaryDirectory(dir=folder.parent) as scratch:
        folder.mkdir(exist_ok=True)
        for file in tokenizer.save_pretrained(scratch):  # each is moved whole, since another replica may be reading
            Path(file).replace(folder / Path(file).name)
    return str(folder)


def encode_all(backend: Any, texts: Iterable[str]) -> list[list[int]]:
    """Tokenize with a `tokenizers.Tokenizer`, adding no tokens. Unlike its `encode`, this lets other threads run."""

    def encode(batch: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in backend.encode_batch_fast(batch, add_special_tokens=False)]

    return encode_in_slices(encode, list(texts))


def special_ids(tokenizer: Tokenizer) -> set[int]:
    return {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}


def fingerprint(tokenizer: Tokenizer) -> str:
    """Return a hash that is equal for two tokenizers only if every id means the same in both."""
    return hashlib.sha256(orjson.dumps(tokenizer.get_vocab(), option=orjson.OPT_SORT_KEYS)).hexdigest()
