"""Hashes of a conversation's prefixes, by which the router recognizes its next turn."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from gateway.conversation import INSTRUCTING_ROLES, Conversation, Dialogue, RawPrompts

_RAW_BLOCK_TOKENS = 64
_WORTHY_PREAMBLE_BYTES = 1000
_MAX_TURNS = 256
_BYTES_OF_TOKEN, _MAX_RAW_BYTES = 4, 1 << 18


class PrefixHashes(NamedTuple):
    """Each is a hash of the conversation up to some point."""

    preamble: bytes | None  # the LoRA, tools and system prompt, which other conversations may share
    turns: list[bytes]  # where each earlier request of the conversation ended, and last this one


NO_PREFIX = PrefixHashes(None, [])  # of work that no cache helps


def prefix_hashes_of(conversation: Conversation, prompt: list[int], lora: str | None = None) -> PrefixHashes:
    so_far = blake2b(msgspec.json.encode([lora, conversation.cache_salt]), digest_size=8)
    preamble, turns = so_far.digest() if lora else None, []
    if isinstance(dialogue := conversation.input, Dialogue):
        messages = dialogue.messages
        start = next((i for i, each in enumerate(messages) if each.role not in INSTRUCTING_ROLES), len(messages))
        so_far.update(shared := msgspec.json.encode([dialogue.tools, messages[:start]]))
        preamble = so_far.digest() if len(shared) >= _WORTHY_PREAMBLE_BYTES else preamble
        for place, message in enumerate(messages[start:]):
            if message.role == "assistant" and place:
                turns.append(so_far.digest())
            so_far.update(message.text.encode())  # not its reasoning, which clients drop
            for image in message.images:
                so_far.update(image.data or image.url.encode())
        turns.append(so_far.digest())
    else:
        for end in range(_RAW_BLOCK_TOKENS, max(len(prompt), _RAW_BLOCK_TOKENS) + 1, _RAW_BLOCK_TOKENS):
            so_far.update(array("q", prompt[end - _RAW_BLOCK_TOKENS : end]))
            turns.append(so_far.digest())
    return PrefixHashes(preamble, turns[:1] + turns[1:][-_MAX_TURNS:])


def relayed_prefix_hashes(conversation: Conversation) -> PrefixHashes:
    """With no tokenizer, every few bytes of a raw prompt stand for a token."""
    first = conversation.input.prompts[0] if isinstance(conversation.input, RawPrompts) else ""
    text = (first if isinstance(first, str) else str(first[:_MAX_RAW_BYTES]))[:_MAX_RAW_BYTES]
    return prefix_hashes_of(conversation, [*text.encode()[::_BYTES_OF_TOKEN]])
