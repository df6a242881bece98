"""This module holds all that is known of a generating model without its engine. The server and the library share it."""

from msgspec.structs import replace

from gateway.conversation import Conversation, Dialogue, Infill, Input, Json, Parsing, Sampling, ThinkingBudget
from gateway.errors import GatewayError
from gateway.formats.families import ModelFormat
from gateway.formats.parsers import parsers_of
from gateway.preprocess.constraints import Compile, OutputPlanner
from gateway.preprocess.history import with_added_text
from gateway.preprocess.prompts import PromptBuilder
from gateway.preprocess.template import ChatTemplate
from gateway.protocols.common.fields import template_variables
from gateway.tokenizer import Tokenizer


class ChatModel:
    """Preprocessing uses this to build a model's prompts, and to plan how its replies are constrained and read."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, format: ModelFormat, compile: Compile | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.format = format
        self.prompts = PromptBuilder(tokenizer, template)
        self.parsers = parsers_of(format, tokenizer)
        self.output = OutputPlanner(self.prompts, self.parsers, compile)

        # `load_model` sets these, from the config and from its checks of the template.
        self.warnings: list[str] = []  # about its format, for whoever starts it
        self.chat_refusal: str | None = None
        self.tools_need_parser = False
        self.template_defaults: Json = {}
        self.shows_schema = False

        self._words_that_open_calls: list[str] = []
        self._ids_that_end_calls: list[int] = []
        if self.parsers and self.parsers.calls:
            added = tokenizer.get_added_vocab()
            self._words_that_open_calls = self.parsers.calls.words_that_open(added)
            self._ids_that_end_calls = [added[token] for token in self.parsers.calls.end_tokens if token in added]

    def accept(self, conversation: Conversation) -> Conversation:
        """Return the request with the model's defaults and end tokens. Raise GatewayError for what it cannot do."""
        source = conversation.input
        if isinstance(source, Dialogue) and self.chat_refusal:
            message = f"The model '{conversation.model}' cannot chat. {self.chat_refusal}"
            raise GatewayError(message, 400, "unknown_model_format", "model")

        if self.template_defaults:
            source = self.with_defaults(source)
        if self.shows_schema and isinstance(source, Dialogue) and conversation.schema is not None:
            source = _with_schema(source, conversation.schema)
        self.output.check_tools(conversation, self.tools_need_parser)
        return replace(conversation, input=source, sampling=self._sampling_for(source, conversation.sampling))

    def with_defaults(self, source: Input) -> Input:
        """Add the config's template variables to an input, under the request's own."""
        if not isinstance(source, Dialogue):
            return source
        defaults = template_variables(self.template_defaults, None, None)
        if source.template_kwargs.get("enable_thinking") is False:  # a default effort would turn thinking back on
            defaults.pop("reasoning_effort", None)
        return replace(source, template_kwargs=defaults | source.template_kwargs)

    def _sampling_for(self, source: Input, sampling: Sampling) -> Sampling:
        forbids_calls = isinstance(source, Dialogue) and source.tools and source.tool_choice.mode == "none"
        if forbids_calls and self._words_that_open_calls:
            # The tools stay in the prompt, so the model would otherwise write a call, which would come back as text.
            given_words = sampling.bad_words or []
            sampling = replace(sampling, bad_words=given_words + self._words_that_open_calls)

        end_ids = []
        if isinstance(source, Dialogue):
            end_ids = self._ids_that_end_calls
        elif isinstance(source, Infill) and self.prompts.infill:
            end_ids = self.prompts.infill.end_ids
        if end_ids and not sampling.ignore_eos:
            given_ids = sampling.stop_token_ids or []
            sampling = replace(sampling, stop_token_ids=given_ids + end_ids)
        return sampling

    def thinking_budget(self, conversation: Conversation, parsing: Parsing | None) -> ThinkingBudget | None:
        """Return what a replica needs to end a thought at the request's budget, or None if that cannot apply."""
        dialogue = conversation.input
        if not isinstance(dialogue, Dialogue) or dialogue.thinking_budget is None:
            return None
        if parsing is None or self.parsers is None:
            return None

        if self.format.is_harmony:
            start = "<|channel|>analysis<|message|>"
            ends = ["<|end|>"]
            closing = "<|end|><|start|>assistant"
            if not parsing.tools:
                closing += "<|channel|>final<|message|>"
        else:
            markers = self.parsers.reasoning_markers
            may_think = parsing.reasons or parsing.may_reason
            if not (may_think and markers and all(markers)):
                return None
            start, closing = markers
            ends = [closing, *self.parsers.call_markers]
            is_opened_by_prompt = parsing.reasons and start in self.tokenizer.decode(parsing.opening)
            if is_opened_by_prompt:
                start = ""

        start_ids = self.tokenizer.encode(start, add_special_tokens=False)
        closing_ids = self.tokenizer.encode(closing, add_special_tokens=False)
        return ThinkingBudget(dialogue.thinking_budget + len(start_ids), start, ends, closing_ids)


def _with_schema(dialogue: Dialogue, schema: str) -> Dialogue:
    """Show a schema in the prompt, since a grammar gives the model the names of fields but not their descriptions."""
    request = f"Answer with JSON that matches this schema:\n{schema}"
    return replace(dialogue, messages=with_added_text(dialogue.messages, after=request))
