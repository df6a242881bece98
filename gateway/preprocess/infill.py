"""Fill-in-the-middle prompts, in the tokens that a code model was trained with."""

from typing import NamedTuple

from gateway.conversation import Infill
from gateway.preprocess.special_tokens import blind_copy
from gateway.tokenizer import Tokenizer, encode_all, special_ids


class _TokenSet(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    repository: str = ""
    file: str = ""


# The first that a tokenizer has whole is its own.
_TOKEN_SETS = [
    _TokenSet("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"),  # Qwen
    _TokenSet("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", file="<|file_separator|>"),  # CodeGemma
    _TokenSet("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    _TokenSet("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"),  # StarCoder2
    _TokenSet("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    _TokenSet("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
]
# An instruction-tuned model's generation config may lack the token that ends a middle.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|EOT|>", "<｜end▁of▁sentence｜>")


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, tokens: _TokenSet, start: list[int]) -> None:
        added = tokenizer.get_added_vocab()
        self._start = start
        self._prefix, self._suffix, self._middle, self._repository, self._file = (
            [added[token]] if token else [] for token in tokens
        )
        self.end_ids = [added[token] for token in (*tokens, *_ENDS) if token in added]
        self._plain = blind_copy(tokenizer.backend_tokenizer, special_ids(tokenizer).union(self.end_ids))

    @classmethod
    def of(cls, tokenizer: Tokenizer, start: list[int]) -> "InfillFormat | None":
        added = tokenizer.get_added_vocab()
        found = (tokens for tokens in _TOKEN_SETS if all(token in added for token in tokens if token))
        return cls(tokenizer, tokens, start) if (tokens := next(found, None)) else None

    def build(self, infill: Infill, prefix: str, room: int | None) -> tuple[list[int], bool]:
        """The ids, and whether code was left out to keep them within `room`."""
        before, after = self._encode(prefix), self._encode(infill.suffix)
        files = [self._other_file(name, text) for name, text in infill.files]
        opening = self._repository + self._encode("myproject\n") if self._repository else []
        own_name = self._file + self._encode("filename\n") if self._file else []
        is_cut = False
        if room is not None:
            room = max(room - len(self._start) - 3, 0)
            spare, is_cut = room - len(before) - len(after), len(before) + len(after) > room
            excess = sum(map(len, [opening, own_name, *files])) - spare
            while files and excess > 0:
                excess, is_cut = excess - len(files.pop(0)), True
            after = after[: max(room // 4, room - len(before))]
            before = before[max(len(before) + len(after) - room, 0) :]
        context = [token for part in (opening, *files, own_name) for token in part] if files else []
        return [*self._start, *context, *self._prefix, *before, *self._suffix, *after, *self._middle], is_cut

    def _other_file(self, name: str, text: str) -> list[int]:
        heading = self._file + self._encode(f"{name}\n") if self._file else self._encode("\n\n--- snippet ---\n\n")
        return heading + self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return encode_all(self._plain, [text])[0]
