"""This module reads an upstream's reply once more, for its capture, from the bytes that the upstream sent."""

from collections.abc import Sequence

import orjson
from msgspec.structs import replace

from gateway.captures.capture import CapturedChoice
from gateway.conversation import Conversation, Delivery, Dialogue, Json
from gateway.protocols.openai.protocol import CHAT
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.request import present
from gateway.relay.reply import RelayedReply
from gateway.sse.payloads import object_at, objects_at, text_at


def relayed_choices(plan: RelayPlan, conversation: Conversation, received: Sequence[bytes]) -> list[CapturedChoice]:
    """Return the reply's choices. One that is not whole has none."""
    whole = replace(plan.reply, delivery=Delivery(stop=conversation.delivery.stop), n=conversation.n, opened=None)
    if isinstance(conversation.input, Dialogue):
        # With no tools to go by, each call stays a function's call under the name that the model knows.
        plan = replace(plan, translates=True, tools=[])
        whole = replace(whole, operation=CHAT.name, prompt_lengths=[0])

    reply = RelayedReply(replace(plan, reply=whole))
    body = b"".join(map(reply.push, received)) + reply.finish()
    if reply.error:
        return []
    return [_choice_of(choice) for choice in objects_at(orjson.loads(body), "choices")]


def _choice_of(choice: Json) -> CapturedChoice:
    said = object_at(choice, "message") or {"content": text_at(choice, "text")}
    optional = present({"reasoning_content": said.get("reasoning_content"), "tool_calls": said.get("tool_calls")})
    return CapturedChoice({"role": "assistant", "content": said.get("content")} | optional, choice.get("finish_reason"))
