"""Shortening a prompt that is too long, for a request that asks for it."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import takewhile

from msgspec.structs import replace

from gateway.conversation import INSTRUCTING_ROLES, Cut, Dialogue, Prompt
from gateway.errors import GatewayError, invalid

_PARAM = "truncate_prompt_tokens"


def without_old_turns(dialogue: Dialogue, build: Callable[[Dialogue], Prompt], most: int, room: int) -> Prompt:
    """A prompt of over `most` tokens is cut to `room`.

    The instructions and the user's last message stay, and no result is parted from its call.
    """
    messages = dialogue.messages
    kept = len(list(takewhile(lambda message: message.role in INSTRUCTING_ROLES, messages)))
    asked = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    # A turn starts with the user. After that user's last message, the steps of a tool loop can go too.
    starts = [
        place
        for place in range(kept, len(messages))
        if messages[place].role == ("assistant" if place > asked else "user")
    ]

    def starting_at(start: int) -> Prompt:
        question = messages[asked : asked + 1] if kept <= asked < start else []
        return replace(build(replace(dialogue, messages=messages[:kept] + question + messages[start:])), is_cut=True)

    def fits(start: int, tokens: int = room) -> bool:
        try:
            return len(starting_at(start).token_ids) <= tokens
        except GatewayError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    if not starts or fits(kept, most):
        return build(dialogue)
    return starting_at(starts[bisect_left(starts[:-1], True, key=fits)])


def cut_to(prompt: Prompt, cut: Cut, room: int | None, decode: Callable[[list[int]], str]) -> Prompt:
    """`room` is what the window leaves, if it is known."""
    count = min(filter(None, [cut.tokens, room]), default=len(prompt.token_ids))
    if len(prompt.token_ids) <= count:
        return prompt
    if prompt.images:
        raise invalid(_PARAM, "a prompt that has images cannot be cut")
    token_ids = prompt.token_ids[:count] if cut.keeps_start else prompt.token_ids[-count:]
    return Prompt(decode(token_ids), token_ids, is_cut=True)
