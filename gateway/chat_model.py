"""All that is known of a generating model without its engine. The server and the library share it."""

from msgspec.structs import replace

from gateway.conversation import Constraint, Conversation, Dialogue, Infill, Input, Json, Parsing, ThinkingBudget
from gateway.errors import GatewayError
from gateway.formats.families import ModelFormat
from gateway.preprocess.constraints import Compile, OutputPlanner
from gateway.preprocess.history import with_added_text
from gateway.preprocess.prompts import PromptBuilder
from gateway.preprocess.template import ChatTemplate
from gateway.protocols.common.fields import template_variables
from gateway.tokenizer import Tokenizer


class ChatModel:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        format: ModelFormat,
        compile: Compile | None = None,
        has_explicit_parsers: bool = False,
    ) -> None:
        """`has_explicit_parsers` is for the plain `Preprocessor`: tools need no parser, and constraints stay plain."""
        self.tokenizer = tokenizer
        self.format = format
        self._needs_parser = format.has_parser or not has_explicit_parsers
        self.prompts = PromptBuilder(tokenizer, template)
        self.parsers = format.load_parsers(tokenizer)
        self.output = OutputPlanner(self.prompts, self.parsers, compile, format.takes_tags and not has_explicit_parsers)
        self.warnings: list[str] = []  # about its format, for whoever starts it
        self.chat_refusal: str | None = None
        self.template_defaults: Json = {}
        self.shows_schema = False
        added = tokenizer.get_added_vocab()
        calls = self.parsers.calls if self.parsers else None
        self._call_words = calls.words_that_open(added) if calls else []
        self._end_ids = [added[token] for token in (calls.end_tokens if calls else ()) if token in added]

    def accept(self, conversation: Conversation) -> Conversation:
        """The request with the model's defaults and end tokens. Raises GatewayError for what the model cannot do."""
        source, sampling = conversation.input, conversation.sampling
        if isinstance(source, Dialogue) and self.chat_refusal:
            message = f"The model '{conversation.model}' cannot chat. {self.chat_refusal}"
            raise GatewayError(message, 400, "unknown_model_format", "model")
        if self.template_defaults:
            conversation = replace(conversation, input=self.with_defaults(source))
        if self.shows_schema and isinstance(dialogue := conversation.input, Dialogue):
            conversation = replace(conversation, input=_with_schema(dialogue, conversation.constraint))
        self.output.check_tools(conversation, self._needs_parser)
        if isinstance(source, Dialogue) and source.tools and source.tool_choice.mode == "none" and self._call_words:
            # The tools stay in the prompt, so the model would otherwise write a call, which would come back as text.
            sampling = replace(sampling, bad_words=[*(sampling.bad_words or ()), *self._call_words])
            conversation = replace(conversation, sampling=sampling)
        end_ids = self._end_ids if isinstance(source, Dialogue) else []
        if isinstance(source, Infill) and self.prompts.infill:
            end_ids = self.prompts.infill.end_ids
        if sampling.ignore_eos or not end_ids:
            return conversation
        return replace(
            conversation, sampling=replace(sampling, stop_token_ids=[*(sampling.stop_token_ids or ()), *end_ids])
        )

    def thinking_budget(self, conversation: Conversation, parsing: Parsing | None) -> ThinkingBudget | None:
        tokens = conversation.input.thinking_budget if isinstance(conversation.input, Dialogue) else None
        if tokens is None or not (parsing and self.parsers):
            return None
        if self.format.is_harmony:
            start, ends = "<|channel|>analysis<|message|>", ["<|end|>"]
            closing = "<|end|><|start|>assistant" + ("" if parsing.tools else "<|channel|>final<|message|>")
        elif (parsing.reasons or parsing.may_reason) and all(markers := self.parsers.reasoning_markers) and markers:
            start, closing = markers
            ends = [closing, *self.parsers.call_markers]
        else:
            return None
        start = (
            ""
            if parsing.reasons and not self.format.is_harmony and start in self.tokenizer.decode(parsing.opening)
            else start
        )
        opening, closing_ids = (self.tokenizer.encode(each, add_special_tokens=False) for each in (start, closing))
        return ThinkingBudget(tokens + len(opening), start, ends, closing_ids)

    def with_defaults(self, source: Input) -> Input:
        """The config's template variables, under the request's own."""
        if not isinstance(source, Dialogue):
            return source
        defaults = template_variables(self.template_defaults, None, None)
        if source.template_kwargs.get("enable_thinking") is False:  # a default effort would turn thinking back on
            defaults.pop("reasoning_effort", None)
        return replace(source, template_kwargs=defaults | source.template_kwargs)


def _with_schema(dialogue: Dialogue, constraint: Constraint | None) -> Dialogue:
    """A grammar gives the model the names of fields, but not their descriptions."""
    if constraint is None or constraint.kind != "json_schema":
        return dialogue
    request = f"Answer with JSON that matches this schema:\n{constraint.value}"
    return replace(dialogue, messages=with_added_text(dialogue.messages, after=request))
