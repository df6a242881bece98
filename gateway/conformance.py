"""This module checks a model's parsers against its own template.

The template writes an assistant's turn. That text is what the model was taught to write, so reading it as the model's
output must give the same turn back.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gateway.chat_model import ChatModel
from gateway.conversation import Json, arguments_object
from gateway.errors import GatewayError
from gateway.events import Arguments, CallStart, EngineChunk, Event, Finish, Reasoning, Text
from gateway.formats.reasoning import Markers
from gateway.postprocess.reply import choice_decoder
from gateway.postprocess.vocabulary import vocabulary_of
from gateway.preprocess.effort import THINKING_OFF, THINKING_ON
from gateway.preprocess.prepare import EngineRequest, with_grammar
from gateway.protocols.openai import chat
from gateway.protocols.openai.protocol import CHAT

QUESTION = "What is the weather in Oslo?"
RESULT = "It is 4 degrees."
THOUGHT = "They want the forecast."
ANSWER = "Cold, 한 4 °C."
REMARK = "Let me look."

_ASKED = {"role": "user", "content": QUESTION}
_THANKS = {"role": "user", "content": "Thanks."}
_FORECAST = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A town."},
        "days": {"type": "integer", "description": "How many."},
        "hours": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
        "metric": {"type": "boolean", "description": "Whether in Celsius."},
        "style": {"type": "object", "properties": {"brief": {"type": "boolean"}}, "description": "How to say it."},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get_forecast", "description": "The weather.", "parameters": _FORECAST}},
    {"type": "function", "function": {"name": "read_clock"}},
]
_OSLO = ("get_forecast", {"city": "Oslo", "days": 2, "hours": [6, 18], "metric": True, "style": {"brief": False}})
_LIMA = ("get_forecast", {"city": "Lima"})
_CLOCK: tuple[str, Json] = ("read_clock", {})


class AssistantTurn(NamedTuple):
    """This is what an assistant says in one turn, as a template is given it or as a client gets it."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[tuple[str, Json | None], ...] = ()  # names, and arguments or None for a call that cannot be read


@dataclass(frozen=True)
class Case:
    """A case has a request, the text that the template writes for a turn after it, and what that text must mean."""

    name: str
    request: Json  # in the Chat protocol
    written: str  # by the template, from the end of the prompt up to the end token
    turn: AssistantTurn

    @property
    def has_tools(self) -> bool:
        return bool(self.request["tools"])


def cases_of(model: ChatModel) -> list[Case]:
    """Return as many cases as the model's template can write."""
    template = model.prompts.template
    if template is None:
        return []

    question = [_ASKED]
    wanted = [("an answer", question, AssistantTurn(THOUGHT, ANSWER))]
    if template.shows_tools and model.format.tool_parser:
        exchange = [_ASKED, *messages_of(AssistantTurn(THOUGHT, "", (_CLOCK,)), RESULT)]
        wanted += [
            ("a call", question, AssistantTurn(THOUGHT, "", (_OSLO,))),
            ("two calls", question, AssistantTurn(THOUGHT, "", (_LIMA, _CLOCK))),
            ("a call after text", question, AssistantTurn(THOUGHT, REMARK, (_LIMA,))),
            ("an answer to a tool's result", exchange, AssistantTurn(THOUGHT, ANSWER)),
            ("a call after a tool's result", exchange, AssistantTurn(THOUGHT, "", (_LIMA,))),
        ]

    cases = []
    for name, history, turn in wanted:
        has_tools = len(history) > 1 or bool(turn.calls)
        for thinks in (False, True):
            case = case_of(model, name, history, turn, thinks, has_tools)
            if case:
                cases.append(case)
    return cases


def case_of(
    model: ChatModel, name: str, history: list[Json], turn: AssistantTurn, thinks: bool, has_tools: bool
) -> Case | None:
    """Return the case for a turn, or None if the template does not write it as the sequel of its own prompt."""
    request = {
        "model": "m",
        "messages": history,
        "tools": TOOLS if has_tools else [],
        "chat_template_kwargs": THINKING_ON if thinks else THINKING_OFF,
    }
    prompt = _render(model, request)

    markers = model.format.markers
    opens_thought = markers and markers.is_open_after(prompt)
    closes_thought = markers and markers.is_closed_after(prompt)
    if closes_thought or not (thinks or opens_thought):
        turn = turn._replace(reasoning="")

    for written in _writings(model, request, prompt, turn):
        # A template may leave parts of the turn out, and those are not expected back.
        calls = tuple((tool, arguments) for tool, arguments in turn.calls if tool in written)
        has_answer = not turn.calls and turn.text in written
        if not calls and not has_answer:
            continue
        if markers and not markers.channel:
            written = _after_prompt(written, prompt, markers, turn.reasoning)

        expected = AssistantTurn(calls=calls)
        if turn.text in written:
            expected = expected._replace(text=turn.text)
        if turn.reasoning and turn.reasoning in written:
            expected = expected._replace(reasoning=turn.reasoning)
            name += " with reasoning"
        return Case(name, request, written, expected)
    return None


def reply_to(model: ChatModel, case: Case) -> AssistantTurn:
    """Return what a client gets when the model writes the case's text, a token at a time."""
    plan = with_grammar(model, _with_prompt(model, case.request)).reply_plan("", 0)
    choice = choice_decoder(0, plan, vocabulary_of(model.tokenizer), model.parsers)

    chunks = [EngineChunk([token_id]) for token_id in model.tokenizer.encode(case.written, add_special_tokens=False)]
    chunks.append(EngineChunk([0], finish_reason="stop"))
    events = []
    for chunk in chunks:
        if not choice.finished:
            events += choice.push(chunk)
    return _turn_in(events)


def _turn_in(events: list[Event]) -> AssistantTurn:
    reasoning = ""
    text = ""
    names: list[str] = []
    arguments: dict[int, str] = {}
    for event in events:
        match event:
            case Reasoning():
                reasoning += event.text
            case Text():
                text += event.text
            case CallStart():
                names.append(event.name)
            case Arguments():
                arguments[event.index] = arguments.get(event.index, "") + event.text

    calls = [(name, arguments_object(arguments.get(index, ""))) for index, name in enumerate(names)]
    if Finish(0, "malformed_call") in events:
        calls.append(("", None))
    return AssistantTurn(reasoning.strip(), text.strip(), tuple(calls))


def fits_forced_grammar(model: ChatModel, case: Case) -> bool:
    """Return whether a forced call could be written as the template writes it. A case that is not only calls passes."""
    from gateway.formats.backends import accepts, grammar_for

    if case.turn.text or not case.turn.calls:
        return True
    forced = with_grammar(model, _with_prompt(model, case.request | {"tool_choice": "required"}))
    parsing = forced.parsing
    constraint = forced.constraint
    if not (parsing and constraint and model.parsers) or constraint.kind != "structural_tag":
        return True  # it is forced as plain JSON

    constrained_text = case.written
    if parsing.grammar_waits:
        _, end = model.parsers.reasoning_markers
        if end:
            constrained_text = case.written.partition(end)[2]
    return accepts(grammar_for(constraint), constrained_text)


def messages_of(turn: AssistantTurn, result: str = "Done.") -> list[Json]:
    """Return the assistant's message in the Chat protocol, and a result for each of its calls."""
    calls = []
    results = []
    for place, (name, arguments) in enumerate(turn.calls):
        call_id = f"call{len(result):03}{place:02}"
        calls.append({"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}})
        results.append({"role": "tool", "tool_call_id": call_id, "content": result})
    message = {"role": "assistant", "content": turn.text, "reasoning": turn.reasoning or None, "tool_calls": calls}
    return [message, *results]


def _with_prompt(model: ChatModel, request: Json) -> EngineRequest:
    """Build a request's prompt, even if the model would refuse that request."""
    conversation = chat.read(request)
    return EngineRequest(CHAT, conversation, model.prompts.build(conversation.input))


def _render(model: ChatModel, request: Json, sequel: list[Json] | None = None) -> str:
    """Return what the template writes after the request's last message, or "" if it refuses.

    That is the messages of the `sequel`, or without those the opening of the assistant's turn.
    """
    messages = request["messages"]
    dialogue = chat.read(request | {"messages": messages + (sequel or [])}).input
    if sequel:
        dialogue = replace(dialogue, ending="none")
    try:
        (prompt,) = model.prompts.build(dialogue)
    except GatewayError:
        return ""
    return prompt.text.partition(messages[-1]["content"])[2]


def _writings(model: ChatModel, request: Json, prompt: str, turn: AssistantTurn) -> Iterator[str]:
    """Yield the turn's text at the end of a history, and with more after it. Templates may get one of them wrong."""
    markers = model.format.markers
    if markers and not markers.channel:
        prompt = re.sub(rf"({re.escape(markers.start)}\s*)?({re.escape(markers.end)}\s*)?$", "", prompt)
    if not prompt.strip() and len(request["messages"]) <= 1:
        return

    # Only the header's words must match, since some templates indent a prompt and a history differently.
    header_words = [re.escape(word) for word in prompt.split()]
    header = re.compile(r"\s*" + r"\s*".join(header_words))

    message, *results = messages_of(turn)
    sequels = [[message], [message, _THANKS]]
    if results:
        sequels = [[message, *results], [message]]

    for sequel in sequels:
        rendered = _render(model, request, sequel)
        found_header = header.match(rendered)
        if not found_header:
            continue
        rest = rendered[found_header.end() :].removeprefix(_trailing_space(prompt))
        if not turn.calls:
            before_text, text, _ = rest.partition(turn.text)
            yield before_text + text
            continue

        ends = [rest.index(token) for token in _end_tokens(model) if token in rest]
        if ends:
            yield rest[: min(ends)]
        elif len(sequel) == 1:
            yield rest


def _end_tokens(model: ChatModel) -> list[str]:
    """Return the tokens that end a turn of calls."""
    tokens = []
    if not model.format.is_harmony:
        # The first added token that the template writes after an answer ends any turn.
        request = {"model": "m", "messages": [_ASKED]}
        rendered = _render(model, request, [*messages_of(AssistantTurn(text=ANSWER)), _THANKS])
        after_answer = rendered.partition(ANSWER)[2]
        markers = [token for token in model.tokenizer.get_added_vocab() if token.strip() and token in after_answer]
        if model.format.markers:
            markers = [token for token in markers if not model.format.markers.is_made_with(token)]
        if markers:
            tokens.append(min(markers, key=after_answer.index))

    if model.tokenizer.eos_token:
        tokens.append(model.tokenizer.eos_token)
    if model.parsers and model.parsers.calls:
        tokens += model.parsers.calls.end_tokens
    return tokens


def _after_prompt(written: str, prompt: str, markers: Markers, thought: str) -> str:
    """Turn a template's text for a past turn into what the model would write after this prompt.

    Many templates leave a past thought out, or write the markers that the prompt has written already.
    """
    start = re.escape(markers.start)
    end = re.escape(markers.end)
    empty_thought = re.compile(rf"^\s*({start})?(\s*{end})?(?<=\S)")

    if thought and thought not in written:
        answer = empty_thought.sub("", written)
        opening_tag, closing_tag = markers.answer_tags or ("", "")
        written = f"{markers.start}{thought}{markers.end}{opening_tag}{answer}{closing_tag}"

    if markers.is_open_after(prompt):
        return re.sub(rf"^\s*{start}", "", written).removeprefix(_trailing_space(prompt))
    if markers.is_closed_after(prompt):
        return empty_thought.sub("", written).removeprefix(_trailing_space(prompt))
    return written


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
