"""This module turns a conversation's input into token ids."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from gateway.conversation import Dialogue, Infill, Input, Prompt
from gateway.errors import GatewayError
from gateway.preprocess.infill import InfillFormat
from gateway.preprocess.limits import check_token_ids, too_long
from gateway.preprocess.long_texts import encode_in_slices
from gateway.preprocess.template import ChatTemplate
from gateway.preprocess.token_cache import TokenCache, reads_pieces_alone
from gateway.tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 1 << 21  # of one request, whatever the model's window

_NO_INFILL = "This model cannot fill in code: its tokenizer has no fill-in-the-middle tokens."
_WORTH_CACHING = 2000  # characters
_SLICE_CHARACTERS = 1 << 16
_TOKENS_OF_A_CUT = 64  # cutting a text into slices is taken to add at most this many tokens to each
_USUAL_TOKEN_BYTES = 6


class Bound(NamedTuple):
    """A prompt that surely has more tokens than its bound is refused before all of it is tokenized."""

    tokens: int
    param: str | None = None  # given for a model's window

    def error(self, fewest: int) -> GatewayError:
        if self.param:
            return too_long(self.tokens, f"at least {fewest}", self.param)
        return GatewayError(f"A request may have up to {self.tokens} tokens.", 400, "context_length_exceeded")


ANY_WINDOW = Bound(MAX_PROMPT_TOKENS)


class PromptBuilder:
    """Each model has a builder, which renders and tokenizes its prompts. Several threads may call it at once."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.vocab_size = len(tokenizer)

        self._reads_pieces_alone = reads_pieces_alone(tokenizer)
        self._pieces: TokenCache | None = None
        if template and template.guard.cut_markers and self._reads_pieces_alone:
            self._pieces = TokenCache(template.guard.cut_markers)

        added_ids = self._encode("", add_special_tokens=True)
        self._bos: list[int] = []  # it stays empty unless the tokenizer adds that token to a text
        if added_ids[:1] == [tokenizer.bos_token_id]:
            self._bos = [tokenizer.bos_token_id]
        self._adds_more_than_bos = added_ids != self._bos
        self.infill = InfillFormat.of(tokenizer, self._bos)

    def build(
        self, source: Input, room: int | None = None, bound: Bound = ANY_WINDOW, salt: str | None = None
    ) -> list[Prompt]:
        """Return an input's prompts. Only code with a gap is ever cut to `room`.

        Like the engine's cache, that of tokenized pieces is shared only under the same `salt`.
        """
        prompts = []
        total_tokens = 0
        for prompt in self._prompts_of(source, room, bound, salt):
            prompts.append(prompt)
            total_tokens += len(prompt.token_ids)
            if total_tokens > MAX_PROMPT_TOKENS:
                raise ANY_WINDOW.error(total_tokens)
        return prompts

    def decode(self, token_ids: list[int], param: str) -> str:
        check_token_ids(token_ids, self.vocab_size, param)
        # Unlike the tokenizer's `decode`, this lets other threads run meanwhile.
        (text,) = self.tokenizer.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def _prompts_of(self, source: Input, room: int | None, bound: Bound, salt: str | None) -> Iterator[Prompt]:
        if isinstance(source, Dialogue):
            prompt = self._from_dialogue(source, bound, salt)
            lacks_bos = self._bos and prompt.token_ids[:1] != self._bos
            if source.add_special_tokens and lacks_bos:
                prompt.token_ids.insert(0, self.tokenizer.bos_token_id)
            yield prompt
        elif isinstance(source, Infill):
            for prefix in source.prefixes:
                yield self._from_infill(source, prefix, room, bound)
        else:
            for raw in source.prompts:
                if isinstance(raw, str):
                    yield self._from_text(raw, source.add_special_tokens, bound)
                else:
                    yield Prompt(self.decode(raw, "prompt"), raw)

    def _from_dialogue(self, dialogue: Dialogue, bound: Bound, salt: str | None) -> Prompt:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or set `chat_template` in its config."
            raise GatewayError(message, 400, "no_chat_template", "messages")

        # Rendering holds up other threads, so the length is checked ahead of it too. That check counts only what is
        # sure to be in the prompt: a template may trim text, and drop the reasoning in an assistant's old turns.
        sure_texts = [message.text for message in dialogue.messages if message.role != "assistant"]
        self._check_count(sure_texts, bound, trim=str.strip)

        rendered, images = self.template.render(dialogue, salt)
        if isinstance(rendered, list):
            return Prompt(self.decode(rendered, "messages"), rendered, images)

        guard = self.template.guard
        is_guarded = guard.is_needed(rendered)
        text = guard.unmask(rendered) if is_guarded else rendered
        self._check_count([text], bound)

        if self._pieces and len(text) >= _WORTH_CACHING:
            encode_all = guard.encode if is_guarded else self._encode_all
            token_ids = self._pieces.encode(rendered, encode_all, scope=(is_guarded, salt))
        elif is_guarded:
            (token_ids,) = guard.encode([rendered])
        else:
            token_ids = self._encode(text, add_special_tokens=False)
        return Prompt(text, token_ids, images)

    def _from_infill(self, infill: Infill, prefix: str, room: int | None, bound: Bound) -> Prompt:
        if infill.may_cut:
            bound = ANY_WINDOW
        else:
            room = None
        self._check_count([prefix, infill.suffix, *chain.from_iterable(infill.files)], bound)
        if self.infill is None:
            raise GatewayError(_NO_INFILL, 400, "unsupported_parameter", infill.param)

        token_ids, is_cut = self.infill.build(infill, prefix, room)
        return Prompt(self.decode(token_ids, infill.param), token_ids, is_cut=is_cut)

    def _from_text(self, text: str, add_special_tokens: bool, bound: Bound) -> Prompt:
        self._check_count([text], bound)
        token_ids = self._encode(text, add_special_tokens)
        # The caller's own template may have written BOS already.
        if add_special_tokens and self._bos and token_ids[1:2] == self._bos:
            del token_ids[0]
        return Prompt(text, token_ids)

    def _check_count(self, texts: list[str], bound: Bound, trim: Callable[[str], str] = str) -> None:
        """Refuse texts that surely have more tokens than the bound.

        Tokenizing takes a hundred times a text's memory, so texts that may be too long are first counted in slices.
        """
        size = sum(map(_utf8_size, texts))
        if size <= min(_USUAL_TOKEN_BYTES * bound.tokens, MAX_PROMPT_TOKENS):
            return

        fewest_tokens = 0
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                piece = trim(text[start : start + _SLICE_CHARACTERS])
                count = len(self._encode(piece, add_special_tokens=False))
                fewest_tokens += max(count - _TOKENS_OF_A_CUT, 0)
                if fewest_tokens > bound.tokens:
                    raise bound.error(fewest_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # A long text is tokenized in slices where that gives the same ids.
        if len(text) > _SLICE_CHARACTERS and self._reads_pieces_alone:
            if not add_special_tokens:
                return self._encode_all([text])[0]
            if not self._adds_more_than_bos:
                return self._bos + self._encode_all([text])[0]
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        def encode(batch: list[str]) -> list[list[int]]:
            return list(self.tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"])

        return encode_in_slices(encode, texts)


def _utf8_size(text: str) -> int:
    if text.isascii():  # this takes no time, and spares a copy
        return len(text)
    return len(text.encode())
