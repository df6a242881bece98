"""This module makes a fast tokenizer from a tiktoken model's files, such as Kimi's, without running their code."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gateway.errors import ConfigError
from gateway.hub_files import find_file

_VOCABULARY = "tiktoken.model"
_OTHER_VOCABULARY = re.compile(rb"""["']([\w.-]+\.tiktoken)["']""")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def is_tiktoken(source: str, **hub_options: Any) -> bool:
    if find_file(source, "tokenizer.json", **hub_options):
        return False
    return _vocabulary_file(source, hub_options) is not None


def _vocabulary_file(source: str, hub_options: dict[str, Any]) -> Path | None:
    """Return the file of the usual name, or else the one that the tokenizer's code names."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    usual = find_file(source, _VOCABULARY, **hub_options)
    if usual or not find_file(source, "tokenizer_config.json", **hub_options):
        return usual

    config = get_tokenizer_config(source, **hub_options)
    if not config.get("added_tokens_decoder"):  # only its code knows its control tokens
        return None
    for code in _code_of(source, config, hub_options):
        named = _OTHER_VOCABULARY.search(code)
        if named:
            return find_file(source, named[1].decode(), **hub_options)
    return None


def load_tiktoken(source: str, **hub_options: Any) -> Any:
    """Return a tokenizer that gives the same ids as the model's own tokenizer class."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    config = get_tokenizer_config(source, **hub_options)
    pattern = _split_pattern(source, config, hub_options)
    vocabulary_file = _vocabulary_file(source, hub_options)
    backend = TikTokenConverter(str(vocabulary_file), pattern).converted()
    _add_tokens(backend, config)

    template = config.get("chat_template")
    template_file = find_file(source, "chat_template.jinja", **hub_options)
    if template_file:
        template = template_file.read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, name_or_path=source, chat_template=template, **_named_tokens(config)
    )


def _add_tokens(backend: Any, config: dict[str, Any]) -> None:
    from tokenizers import AddedToken

    added = {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
    # An added token gets the next free id, so the gaps between them must be filled.
    for token_id in range(backend.get_vocab_size(), max(added, default=0) + 1):
        token = added.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        backend.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {}
    for name in _NAMED_TOKENS:
        token = config.get(name)
        if not token:
            continue
        if isinstance(token, dict):
            token = token["content"]
        named[name] = token
    return named


def _code_of(source: str, config: dict[str, Any], hub_options: dict[str, Any]) -> Iterator[bytes]:
    class_names = config.get("auto_map", {}).get("AutoTokenizer") or ()
    for class_name in filter(None, class_names):
        module = class_name.rpartition(".")[0]
        code_file = find_file(source, f"{module}.py", **hub_options)
        if code_file:
            yield code_file.read_bytes()


def _split_pattern(source: str, config: dict[str, Any], hub_options: dict[str, Any]) -> str:
    """Return the regex that cuts text into words. Only the tokenizer's code has it, as its encoding's `pat_str`."""
    for code in _code_of(source, config, hub_options):
        pattern = _pattern_in(code)
        if pattern:
            return pattern
    raise ConfigError(
        f"its tokenizer is a {_VOCABULARY}, and the tokenizer's code has no constant `pat_str` to go with it. "
        "Set `engine.tokenizer` to a copy that has a tokenizer.json"
    )


def _pattern_in(code: bytes) -> str | None:
    """Return the constant that the code passes as `pat_str`, or else assigns to that name."""
    assigned: dict[str, ast.expr] = {}
    passed: list[ast.expr] = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Assign):
            assigned[_name(node.targets[0])] = node.value
        elif isinstance(node, ast.keyword) and node.arg == "pat_str":
            passed.append(node.value)

    if passed:
        return _constant(passed[0], assigned)
    return _constant(assigned.get("pat_str"), assigned)


def _name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _constant(node: ast.expr | None, assigned: dict[str, ast.expr]) -> str | None:
    """Evaluate a string, a name for one, or a `join` of those. Return None for any other expression."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name() | ast.Attribute():
            # A name is followed only once, which ends a cycle.
            return _constant(assigned.pop(_name(node), None), assigned)
        case ast.Call(ast.Attribute(ast.Constant(str(joint)), "join"), [ast.List(parts) | ast.Tuple(parts)]):
            texts = [_constant(part, assigned) for part in parts]
            if None not in texts:
                return joint.join(map(str, texts))
    return None
