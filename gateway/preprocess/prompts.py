"""A conversation's input as token ids."""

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
_SLICE_CHARACTERS, _TOKENS_OF_A_CUT, _USUAL_TOKEN_BYTES = 1 << 16, 64, 6


class Bound(NamedTuple):
    tokens: int
    param: str | None = None  # given for a model's window

    def error(self, fewest: int) -> GatewayError:
        if self.param:
            return too_long(self.tokens, f"at least {fewest}", self.param)
        return GatewayError(f"A request may have up to {self.tokens} tokens.", 400, "context_length_exceeded")


ANY_WINDOW = Bound(MAX_PROMPT_TOKENS)


class PromptBuilder:
    """One for each model. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = template
        cuts = template.guard.cut_markers if template else []
        self._reads_pieces_alone = reads_pieces_alone(tokenizer)
        self._pieces = TokenCache(cuts) if cuts and self._reads_pieces_alone else None
        self.vocab_size = len(tokenizer)
        added = self._encode("", add_special_tokens=True)
        self._adds_bos = added[:1] == [tokenizer.bos_token_id]
        self._adds_more = len(added) > self._adds_bos
        self.infill = InfillFormat.of(tokenizer, [tokenizer.bos_token_id] if self._adds_bos else [])

    def build(
        self, source: Input, room: int | None = None, bound: Bound = ANY_WINDOW, salt: str | None = None
    ) -> list[Prompt]:
        """Only code with a gap is ever cut to `room`. A prompt far over `bound` is refused half read.

        Like the engine's cache, that of tokenized pieces is shared only under the same `salt`.
        """
        prompts, total = [], 0
        for prompt in self._each(source, room, bound, salt):
            prompts.append(prompt)
            if (total := total + len(prompt.token_ids)) > MAX_PROMPT_TOKENS:
                raise ANY_WINDOW.error(total)
        return prompts

    def _each(self, source: Input, room: int | None, bound: Bound, salt: str | None) -> Iterator[Prompt]:
        if isinstance(source, Dialogue):
            rendered = self._from_dialogue(source, bound, salt)
            if source.add_special_tokens and self._adds_bos and rendered.token_ids[:1] != [self.tokenizer.bos_token_id]:
                rendered.token_ids.insert(0, self.tokenizer.bos_token_id)
            yield rendered
        elif isinstance(source, Infill):
            for prefix in source.prefixes:
                texts = [prefix, source.suffix, *chain(*source.files)]
                self._check_count(texts, ANY_WINDOW if source.may_cut else bound)
                yield self._from_infill(source, prefix, room if source.may_cut else None)
        else:
            for prompt in source.prompts:
                if isinstance(prompt, str):
                    self._check_count([prompt], bound)
                    yield self._from_text(prompt, source.add_special_tokens)
                else:
                    yield Prompt(self.decode(prompt, "prompt"), prompt)

    def _check_count(self, texts: list[str], bound: Bound, trim: Callable[[str], str] = str) -> None:
        """Tokenizing takes a hundred times the text's memory, so doubtful text is first counted in slices."""
        size = sum(len(text) if text.isascii() else len(text.encode()) for text in texts)
        if size <= min(_USUAL_TOKEN_BYTES * bound.tokens, MAX_PROMPT_TOKENS):
            return
        fewest = 0
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                count = len(self._encode(trim(text[start : start + _SLICE_CHARACTERS]), False))
                fewest += max(count - _TOKENS_OF_A_CUT, 0)
                if fewest > bound.tokens:
                    raise bound.error(fewest)

    def decode(self, token_ids: list[int], param: str) -> str:
        check_token_ids(token_ids, self.vocab_size, param)
        # Unlike `decode`, this lets other threads run meanwhile.
        return str(self.tokenizer.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    def _from_dialogue(self, dialogue: Dialogue, bound: Bound, salt: str | None) -> Prompt:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or set `chat_template` in its config."
            raise GatewayError(message, 400, "no_chat_template", "messages")
        # Also ahead of rendering, which holds up other threads. A template may trim, and drop old reasoning.
        self._check_count([each.text for each in dialogue.messages if each.role != "assistant"], bound, str.strip)
        (rendered, images), guard = self.template.render(dialogue), self.template.guard
        if isinstance(rendered, list):
            return Prompt(self.decode(rendered, "messages"), rendered)
        is_guarded = guard.is_needed(rendered)
        text = guard.unmask(rendered) if is_guarded else rendered
        self._check_count([text], bound)
        if self._pieces and len(text) >= _WORTH_CACHING:
            encode_all = guard.encode if is_guarded else self._encode_all
            return Prompt(text, self._pieces.encode(rendered, encode_all, (is_guarded, salt)), images)
        return Prompt(text, guard.encode([rendered])[0] if is_guarded else self._encode(text, False), images)

    def _from_infill(self, infill: Infill, prefix: str, room: int | None) -> Prompt:
        if self.infill is None:
            raise GatewayError(_NO_INFILL, 400, "unsupported_parameter", infill.param)
        token_ids, is_cut = self.infill.build(infill, prefix, room)
        return Prompt(self.decode(token_ids, infill.param), token_ids, is_cut=is_cut)

    def _from_text(self, text: str, add_special_tokens: bool) -> Prompt:
        token_ids = self._encode(text, add_special_tokens)
        # The caller's own template may have written BOS already.
        if add_special_tokens and self._adds_bos and token_ids[1:2] == token_ids[:1]:
            del token_ids[0]
        return Prompt(text, token_ids)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _SLICE_CHARACTERS and self._reads_pieces_alone and not (add_special_tokens and self._adds_more):
            return [self.tokenizer.bos_token_id] * (add_special_tokens and self._adds_bos) + self._encode_all([text])[0]
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        def encode(batch: list[str]) -> list[list[int]]:
            return list(self.tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"])

        return encode_in_slices(encode, texts)
