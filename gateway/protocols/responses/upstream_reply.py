"""Responses' events."""

from gateway.conversation import Json
from gateway.events import Usage
from gateway.protocols.upstream.ordering import OrderedReply
from gateway.protocols.upstream.reader import Reader, ended_badly, has_media
from gateway.sse.payloads import count_at, object_at, text_at


class ResponsesReader(Reader):
    def __init__(self, reply: OrderedReply) -> None:
        super().__init__(reply)
        self._choice = reply.choice()

    def take(self, event: Json) -> None:
        choice, item, index = self._choice, object_at(event, "item"), count_at(event, "output_index")
        match text_at(event, "type"), item.get("type"):
            case "response.output_text.delta" | "response.refusal.delta", _:
                choice.text(event["delta"])
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta", _:
                choice.reasoning(event["delta"])
            case "response.reasoning_summary_part.added", _ if event.get("summary_index"):
                choice.reasoning("\n\n")
            case "response.function_call_arguments.delta", _:
                choice.call(index, arguments=event["delta"])
            case "response.output_item.added", "function_call":
                choice.call(index, item["call_id"], item["name"])
            case "response.output_item.done", "function_call":
                choice.end_call(index)
            case "response.output_item.done", "reasoning" if item.get("encrypted_content"):
                kept = {name: item[name] for name in ("type", "summary", "encrypted_content")}
                choice.reasoning("", self._signer.pack("responses", kept))
            case "response.output_item.done", "image_generation_call":
                raise has_media()
            case "response.completed" | "response.incomplete", _:
                self._finish(object_at(event, "response"))

    def _finish(self, response: Json) -> None:
        match response["status"], text_at(object_at(response, "incomplete_details"), "reason"):
            case "completed", _:
                self._choice.reason = "stop"
            case "incomplete", reason:
                self._choice.reason = "content_filter" if reason == "content_filter" else "length"
            case status, _:
                raise ended_badly(str(status))
        usage = object_at(response, "usage")
        self._reply.usage = Usage(
            count_at(usage, "input_tokens") or 0,
            count_at(object_at(usage, "input_tokens_details"), "cached_tokens") or 0,
            count_at(usage, "output_tokens") or 0,
            count_at(object_at(usage, "output_tokens_details"), "reasoning_tokens") or 0,
        )
