"""A conversation's input as token ids."""

from gateway.conversation import Dialogue, Infill, Input, Prompt
from gateway.errors import GatewayError, unsupported
from gateway.preprocess.infill import InfillFormat
from gateway.preprocess.limits import check_token_ids, too_long
from gateway.preprocess.renderer import JinjaRenderer, Renderer
from gateway.preprocess.template import ChatTemplate
from gateway.tokenizer import Tokenizer


class PromptBuilder:
    """One for each model. Safe to call from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, chat_template: str | None = None, renderer: Renderer | None = None
    ) -> None:
        self.tokenizer = tokenizer
        if renderer is None and (chat_template or tokenizer.chat_template):
            renderer = JinjaRenderer(tokenizer, chat_template)
        self.template = ChatTemplate(tokenizer, renderer) if renderer else None
        self._vocab_size = len(tokenizer)
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._adds_bos = self._encode("", add_special_tokens=True)[:1] == [tokenizer.bos_token_id]
        self.infill = InfillFormat.of(tokenizer, [tokenizer.bos_token_id] * self._adds_bos)

    def build(self, source: Input, room: int | None = None) -> list[Prompt]:
        """Only code with a gap is ever cut to `room`."""
        if isinstance(source, Infill):
            return [self._from_infill(source, prefix, room if source.may_cut else None) for prefix in source.prefixes]
        if isinstance(source, Dialogue):
            return [self._from_dialogue(source)]
        return [
            self._from_text(prompt, source.add_special_tokens)
            if isinstance(prompt, str)
            else Prompt(self.decode(prompt, "prompt"), prompt)
            for prompt in source.prompts
        ]

    def check_length(self, source: Input, window: int, param: str) -> None:
        """Refuses, without the seconds and gigabytes of tokenizing it, text that no tokenizing could fit."""
        if isinstance(source, Dialogue):
            texts = [message.text for message in source.messages if message.role != "assistant"]
            length = sum(len(text.strip()) for text in texts)  # a template may trim, and drop old reasoning
        elif isinstance(source, Infill):
            length = 0 if source.may_cut else max(map(len, source.prefixes)) + len(source.suffix)
        else:
            length = max(map(len, source.prompts))
        if (fewest := length // self._longest_token) > window:
            raise too_long(window, f"at least {fewest}", param)

    def decode(self, token_ids: list[int], param: str) -> str:
        check_token_ids(token_ids, self._vocab_size, param)
        return str(self.tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False))

    def _from_dialogue(self, dialogue: Dialogue) -> Prompt:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or set `chat_template` in its config."
            raise GatewayError(message, 400, "no_chat_template", "messages")
        (rendered, images), guard = self.template.render(dialogue), self.template.guard
        if isinstance(rendered, list):
            return Prompt(self.decode(rendered, "messages"), rendered)
        if guard.is_needed(rendered):
            return Prompt(guard.unmask(rendered), guard.encode(rendered), images)
        return Prompt(rendered, self._encode(rendered, add_special_tokens=False), images)

    def _from_infill(self, infill: Infill, prefix: str, room: int | None) -> Prompt:
        if self.infill is None:
            raise unsupported(infill.param, "This model's tokenizer has no fill-in-the-middle tokens.")
        token_ids, is_cut = self.infill.build(infill, prefix, room)
        return Prompt(self.decode(token_ids, infill.param), token_ids, is_cut=is_cut)

    def _from_text(self, text: str, add_special_tokens: bool) -> Prompt:
        token_ids = self._encode(text, add_special_tokens)
        # The caller's own template may have written BOS already.
        if add_special_tokens and self._adds_bos and token_ids[1:2] == token_ids[:1]:
            del token_ids[0]
        return Prompt(text, token_ids)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
