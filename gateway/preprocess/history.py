"""Reshapes a history that a template or a provider would refuse, drop or move.

Each change looks only at a message and those before it, so a longer history keeps the prompt's start, and its cache.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from typing import Literal

from msgspec.structs import replace

from gateway.conversation import INSTRUCTING_ROLES, Image, Json, Message, Piece, ToolCall

# "short" is nine letters or digits. A numbered id is `functions.NAME:N`, counted over the history or within a turn.
CallIds = Literal["any", "short", "up_to_40", "numbered", "numbered_in_turn"]


@dataclass(frozen=True)
class Abilities:
    """The shapes of history that a template renders whole and in order."""

    system: bool = True
    two_systems: bool = True
    late_system: bool = True
    repeated_role: bool = True
    assistant_first: bool = True
    empty_turn: bool = True
    call_ids: CallIds = "any"
    parallel_calls: bool = True
    text_beside_calls: bool = True
    text_and_reasoning_beside_calls: bool = True
    user_after_tool: bool = True
    result_images: bool = True
    custom_roles: bool = True


def find_abilities(
    render: Callable[[list[Message]], str], shows_image: Callable[[list[Message]], bool], numbers_calls: bool
) -> Abilities:
    """`render` gives "" for a history that is refused. `shows_image` tries one in the last message."""

    def shows(*messages: Message) -> bool:
        prompt = render(list(messages))
        places = [prompt.find(message.text) for message in messages if message.text]
        return -1 not in places and places == sorted(places)

    system, other_system = Message("system", "probea"), Message("system", "probeb")
    user, other_user, answer = Message("user", "probec"), Message("user", "probed"), Message("assistant", "probee")

    def exchange(*ids: str, text: str = "", reasoning: str | None = None) -> list[Message]:
        calls = tuple(ToolCall(id, "probe", f'{{"a": "argument{place}"}}') for place, id in enumerate(ids))
        results = [Message("tool", f"result{id}", tool_call_id=id) for id in ids]
        return [user, Message("assistant", text, reasoning=reasoning, tool_calls=calls), *results]

    # Where even the plain shape fails, no reshaping would help.
    has_turns, has_calls = shows(user, answer, other_user), shows(*exchange("aaaaaaaaa"))
    two_calls = exchange("aaaaaaaaa", "bbbbbbbbb")
    drops_second_call = "argument0" in render(two_calls) and "argument1" not in render(two_calls)
    call_ids: CallIds = "short" if has_calls and not shows(*exchange("a_1")) else "any"
    if numbers_calls:  # a template that numbers the calls itself starts again in each turn
        call_ids = "numbered_in_turn" if "functions.probe:1" in render(two_calls) else "numbered"
    endings = [[user], exchange("aaaaaaaaa")] if has_calls else [[user]]
    with_text = exchange("aaaaaaaaa", text="probef")
    return Abilities(
        system=not has_turns or all(system.text in render([system, *later]) for later in endings),
        two_systems=not has_turns or shows(system, other_system, user),
        late_system=not has_turns
        or (shows(user, answer, system, other_user) and shows(user, answer, other_user, system)),
        repeated_role=not has_turns or shows(user, other_user),
        assistant_first=not has_turns or shows(answer, user),
        empty_turn=not has_turns or shows(user, Message("assistant", ""), other_user),
        call_ids=call_ids,
        parallel_calls=not has_calls or (shows(*two_calls) and not drops_second_call),
        text_beside_calls=not has_calls or (shows(*with_text) and shows(*with_text, answer, other_user)),
        text_and_reasoning_beside_calls=not has_calls
        or bool(render(exchange("aaaaaaaaa", text="probef", reasoning="probeg"))),
        user_after_tool=not has_calls or shows(*exchange("aaaaaaaaa"), other_user),
        result_images=shows_image(exchange("aaaaaaaaa")),
        custom_roles=all(text in render([replace(user, custom_role="probeh")]) for text in (user.text, "probeh")),
    )


def reshape(messages: list[Message], can: Abilities) -> list[Message]:
    shaped: list[Message] = []
    joined: dict[int, list[Piece]] = {}
    messages = _with_results_in_order(messages)
    if not can.result_images:
        messages = with_images_after_results(messages)
    if not can.text_beside_calls:
        messages = list(_with_text_in_results(messages))
    if not can.parallel_calls:
        messages = list(_one_call_a_turn(messages))
    if can.call_ids in ("numbered", "numbered_in_turn"):
        messages = list(_with_numbered_ids(messages, restarts=can.call_ids == "numbered_in_turn"))
    for message in messages:
        if message.role == "assistant" and not (can.empty_turn or any(message.pieces) or message.tool_calls):
            continue
        is_opening = not shaped or shaped[-1].role in INSTRUCTING_ROLES
        if message.role in INSTRUCTING_ROLES and not (can.system and (is_opening or can.late_system)):
            message = replace(message, role="user")
        if message.custom_role and not can.custom_roles:
            message = replace(message, custom_role=None)
        if can.call_ids in ("short", "up_to_40"):
            message = _with_ids(message, _short_id if can.call_ids == "short" else partial(id_within, 40))
        if message.role == "assistant" and is_opening and not can.assistant_first:
            shaped.append(Message("user", ""))
        if shaped and _must_join(shaped[-1], message, can):
            last = shaped[-1]
            joined.setdefault(len(shaped) - 1, [*last.pieces]).extend(message.pieces)
            shaped[-1] = replace(last, reasoning=last.reasoning or message.reasoning, tool_calls=message.tool_calls)
        else:
            shaped.append(message)
    for place, pieces in joined.items():
        whole = Message.of("user", filter(None, pieces), "\n\n")
        shaped[place] = replace(shaped[place], text=whole.text, mixed=whole.mixed)
    return [_with_fitting_text(message, can) if message.tool_calls else message for message in shaped]


def with_documents(messages: list[Message], documents: list[Json]) -> list[Message]:
    """For a template that has no place for them. They go ahead of the user's last message."""
    texts = ["\n".join(f"{name}: {value}" for name, value in document.items()) for document in documents]
    return with_added_text(messages, before="\n\n".join(["Documents:", *texts]))


def with_added_text(messages: list[Message], before: str = "", after: str = "") -> list[Message]:
    """Around the user's last message."""
    place = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    whole = Message.of("user", filter(None, [before, *messages[place].pieces, after]), "\n\n")
    return [*messages[:place], replace(messages[place], text=whole.text, mixed=whole.mixed), *messages[place + 1 :]]


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so a model can pair a result with its call only by their order."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].tool_calls if are_results and ordered else ()
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        are_distinct = len(places) == len(calls)
        ordered += sorted(run, key=lambda each: places.get(each.tool_call_id, len(calls)) if are_distinct else 0)
    return ordered


def _with_fitting_text(message: Message, can: Abilities) -> Message:
    """For a turn that has calls."""
    if message.text and message.reasoning and not can.text_and_reasoning_beside_calls:
        return replace(message, text="", reasoning=f"{message.reasoning}\n\n{message.text}")
    return message


def _with_text_in_results(messages: list[Message]) -> Iterator[Message]:
    """The text beside a turn's calls moves into their first result, which is the nearest place that is shown."""
    waiting = ""
    for message in messages:
        if message.tool_calls and message.text:
            waiting += f"[With this call, the assistant wrote: {message.text}]\n"
            message = replace(message, text="", mixed=())
        elif waiting and message.role != "assistant":
            whole = Message.of(message.role, [waiting, *message.pieces], "")
            message = replace(message, text=whole.text, mixed=whole.mixed)
            waiting = ""
        yield message


def with_images_after_results(messages: list[Message]) -> list[Message]:
    """The images of each run of tool results move to a user's message that follows it."""
    moved: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        images: list[Image] = []
        for message in run:
            images += message.images * are_results
            moved.append(replace(message, mixed=()) if are_results else message)
        moved += [Message.of("user", images)] if images else []
    return moved


def _must_join(last: Message, message: Message, can: Abilities) -> bool:
    if last.role in INSTRUCTING_ROLES and message.role in INSTRUCTING_ROLES:
        return not can.two_systems
    if last.role == "tool":
        return message.role == "user" and not can.user_after_tool
    return last.role == message.role and not last.tool_calls and not can.repeated_role


def id_within(length: int, id: str) -> str:
    return id if len(id) <= length else hashlib.sha256(id.encode()).hexdigest()[:length]


def _short_id(id: str) -> str:
    """Mistral's models want nine letters or digits."""
    return id if len(id) == 9 and id.isascii() and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]


def _with_ids(message: Message, new_id: Callable[[str], str]) -> Message:
    return replace(
        message,
        tool_calls=tuple(replace(call, id=new_id(call.id)) for call in message.tool_calls),
        tool_call_id=new_id(message.tool_call_id or "") if message.role == "tool" else None,
    )


def _with_numbered_ids(messages: list[Message], restarts: bool) -> Iterator[Message]:
    """Kimi's models write a call's name only in its id, and imitate the ids that they see."""
    numbers = count()
    new_ids: dict[str | None, str] = {}
    for message in messages:
        if restarts:
            numbers = count()
        calls = tuple(replace(call, id=f"functions.{call.name}:{next(numbers)}") for call in message.tool_calls)
        new_ids.update((old.id, new.id) for old, new in zip(message.tool_calls, calls, strict=True))
        yield replace(message, tool_calls=calls, tool_call_id=new_ids.get(message.tool_call_id, message.tool_call_id))


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Parallel calls and their results, as if each call had waited for the result before it."""
    waiting: list[ToolCall] = []
    turn = Message("assistant", "")
    for message in [*messages, None]:
        if message and message.role == "tool" and waiting:
            call = next((each for each in waiting if each.id == message.tool_call_id), waiting[0])
            waiting.remove(call)
            yield from (replace(turn, tool_calls=(call,)), message)
            turn = Message("assistant", "")
            continue
        for call in waiting:
            yield replace(turn, tool_calls=(call,))
            turn = Message("assistant", "")
        waiting = []
        if message and len(message.tool_calls) > 1:
            turn, waiting = message, list(message.tool_calls)
        elif message:
            yield message
