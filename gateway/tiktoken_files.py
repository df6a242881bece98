"""A fast tokenizer from a tiktoken model's files, such as Kimi's, without running the code that comes with them."""

import ast
from pathlib import Path
from typing import Any

from gateway.errors import ConfigError

_VOCABULARY = "tiktoken.model"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def is_tiktoken(source: str, **hub_options: Any) -> bool:
    return _find(source, "tokenizer.json", hub_options) is None and _find(source, _VOCABULARY, hub_options) is not None


def load_tiktoken(source: str, **hub_options: Any) -> Any:
    """The result gives the ids that the model's own tokenizer class gives."""
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    config = get_tokenizer_config(source, **hub_options)
    pattern = _split_pattern(source, config, hub_options)
    backend = TikTokenConverter(str(_find(source, _VOCABULARY, hub_options)), pattern).converted()
    added = {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
    # Added tokens get the next free id, so the gaps between them must be filled.
    for token_id in range(backend.get_vocab_size(), max(added, default=0) + 1):
        token = added.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        backend.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
    named = {name: token for name in _NAMED_TOKENS if (token := config.get(name))}
    template = _find(source, "chat_template.jinja", hub_options)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        name_or_path=source,
        chat_template=template.read_text(encoding="utf-8") if template else config.get("chat_template"),
        **{name: token["content"] if isinstance(token, dict) else token for name, token in named.items()},
    )


def _find(source: str, name: str, hub_options: dict[str, Any]) -> Path | None:
    from transformers.utils import cached_file

    found = cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_options,
    )
    return Path(found) if found else None


def _split_pattern(source: str, config: dict[str, Any], hub_options: dict[str, Any]) -> str:
    """The regex that cuts text into words. Only the tokenizer's code has it, as the `pat_str` of its encoding."""
    classes = config.get("auto_map", {}).get("AutoTokenizer") or ()
    for module in (name.rpartition(".")[0] for name in classes if name):
        if code := _find(source, f"{module}.py", hub_options):
            nodes = list(ast.walk(ast.parse(code.read_bytes())))
            values = {_name(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
            given = (node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "pat_str")
            if pattern := _constant(next(given, values.get("pat_str")), values):
                return pattern
    raise ConfigError(
        f"its tokenizer is a {_VOCABULARY}, and the tokenizer's code has no constant `pat_str` to go with it. "
        "Set `engine.tokenizer` to a copy that has a tokenizer.json"
    )


def _name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _constant(node: ast.expr | None, values: dict[str, ast.expr]) -> str | None:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name() | ast.Attribute():
            return _constant(values.pop(_name(node), None), values)
        case ast.Call(ast.Attribute(ast.Constant(str(joint)), "join"), [ast.List(parts) | ast.Tuple(parts)]):
            texts = [_constant(part, values) for part in parts]
            return None if None in texts else joint.join(map(str, texts))
    return None
