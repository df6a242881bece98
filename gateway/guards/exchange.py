"""This module writes what a guard is asked, and reads its answer. Both follow LiteLLM's generic guardrail API."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from gateway.access.caller import Caller
from gateway.config.guards import GuardConfig
from gateway.conversation import Json
from gateway.errors import GUARD_BLOCKED, GatewayError
from gateway.guards.texts import TextWalk
from gateway.guards.tools import calls_in, tools_in
from gateway.relay.endpoint import Incoming

_LONGEST_REASON = 2000


class UnusableAnswer(Exception):
    """A guard has answered something that cannot be obeyed. The message quotes none of it."""


class _Message(msgspec.Struct):
    content: str


class _Answer(msgspec.Struct):
    action: Literal["NONE", "BLOCKED", "GUARDRAIL_INTERVENED"]
    blocked_reason: Any = None
    texts: list[str] | None = None
    structured_messages: list[_Message] | None = None
    images: list[str] | None = None
    tools: list[Json] | None = None


class Inspection:
    """This is one request's text and files, which its guards see in turn. Each sees what those before it have left."""

    def __init__(self, incoming: Incoming) -> None:
        self._incoming = incoming
        self._sent_texts: list[str] = []
        walk = TextWalk(self._note)
        self._walk(walk)
        self._texts = self._sent_texts
        self._roles = walk.roles
        self._images = [media.url for media in walk.media if media.is_image]
        self._files = [media.url for media in walk.media if not media.is_image]

    def question(self, guard: GuardConfig, model: str, caller: Caller, user: str) -> Json:
        who = {
            "user_api_key_alias": caller.key.name,
            "user_api_key_team_id": caller.key.team,
            "user_api_key_team_alias": caller.key.team,
            "user_api_key_end_user_id": user,
        }
        fields = self.result().fields
        return {
            "input_type": "request",
            "texts": list(self._texts),
            "structured_messages": list(map(_message, self._roles, self._texts)),  # some guards read only these
            "tools": tools_in(fields) or None,
            "tool_calls": calls_in(fields) or None,
            "images": self._images or None,
            "files": self._files or None,
            "model": model,
            "request_data": {name: value for name, value in who.items() if value},
            "litellm_call_id": caller.request_id,
            "additional_provider_specific_params": guard.params,
        }

    def obey(self, guard: GuardConfig, given: Any) -> None:
        """Take a guard's changes, or raise its block."""
        if isinstance(given, dict) and given.get("action") == "BLOCKED":  # whatever else is wrong with the answer
            raise _blocked(guard, given.get("blocked_reason"))
        try:
            answer = msgspec.convert(given, _Answer)
        except msgspec.ValidationError:
            raise UnusableAnswer("its answer has no known `action`, or has texts that are not strings") from None

        if answer.images and answer.images != self._images:
            raise UnusableAnswer("it has changed an image, and a guard can change only text")
        contents = [message.content for message in answer.structured_messages or ()]
        returned = [texts for texts in (answer.texts, contents) if texts]
        if not returned and answer.action == "GUARDRAIL_INTERVENED" and self._texts:
            raise UnusableAnswer("it has intervened, and returned no `texts`")
        sent = self._texts
        for texts in returned:
            if len(texts) != len(sent):
                raise UnusableAnswer(f"it was sent {len(sent)} texts, and has returned {len(texts)}")
        left = sent
        for texts in returned:
            left = list(map(_latest, sent, left, texts))

        if answer.tools:
            tools = tools_in({"tools": answer.tools})
            if all(tools != tools_in(self._with_texts(texts).fields) for texts in (sent, left)):
                raise UnusableAnswer("it has changed the `tools`, and a guard can change only text")
        self._texts = left

    def result(self) -> Incoming:
        """Return the request with the texts that the guards have left."""
        return self._with_texts(self._texts)

    def _with_texts(self, texts: list[str]) -> Incoming:
        if texts == self._sent_texts:
            return self._incoming
        remaining = iter(texts)
        return self._walk(TextWalk(lambda _: next(remaining)))

    def _note(self, text: str) -> str:
        self._sent_texts.append(text)
        return text

    def _walk(self, walk: TextWalk) -> Incoming:
        incoming = self._incoming
        if incoming.form is None:
            return replace(incoming, fields=walk.request(incoming.fields, incoming.operation.input_param))
        before = incoming.form.as_json()
        after = walk.request({"parts": before}, "parts")["parts"]
        return replace(incoming, form=incoming.form.changed(before, after))


def _message(role: str, text: str) -> Json:
    if role == "tool":
        return {"role": role, "content": text, "tool_call_id": "call"}  # which Chat's types require
    return {"role": role, "content": text}


def _latest(sent: str, so_far: str, returned: str) -> str:
    """Keep a change from one of a guard's two lists, where the other only repeats what it was sent."""
    if returned == sent:
        return so_far
    return returned


def _blocked(guard: GuardConfig, reason: Any) -> GatewayError:
    message = f"The guard '{guard.name}' has blocked this request"
    if not reason:
        return GatewayError(f"{message}.", 400, GUARD_BLOCKED)
    shown = str(reason)[:_LONGEST_REASON].encode(errors="replace").decode()
    return GatewayError(f"{message}: {shown}", 400, GUARD_BLOCKED)
