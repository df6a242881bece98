"""The smallest protocol that can be served and relayed. It lives outside the package, and needs no change there.

POST /toy/talk  {"model": "m", "say": "Hi", "stream": true}
data: {"model": "m", "piece": "Hello"}
data: {"model": "m", "piece": "", "why": "stop", "tokens": 2}

Without `stream`, the body is the last event with all of the text.
"""

from gateway.conversation import Conversation, Delivery, Dialogue, Message, Sampling
from gateway.events import End, Failure, Finish, Text
from gateway.protocols.common.fields import ModelName
from gateway.protocols.common.protocol import ModelList, Operation, Protocol, TokenCounting
from gateway.protocols.common.reply_format import ReplyFormat
from gateway.protocols.common.wire import WireModel, sse
from gateway.protocols.common.writer import Writer
from gateway.protocols.upstream.format import RelayFormat, UpstreamApi, at_path
from gateway.protocols.upstream.reader import Reader
from gateway.protocols.upstream.repair import Repair


class ToyRequest(WireModel):
    model: ModelName
    say: str
    stream: bool = False


def read(body):
    request = ToyRequest.read(body)
    return Conversation(request.model, Dialogue([Message("user", request.say)]), Sampling(), Delivery(request.stream))


def error_body(error):
    return {"error": {"message": error.message, "toy": True}}


def failure_event(error, plan, last_output):
    return sse(error_body(error))


def last_event(plan, text, reason, usage):
    return {"model": plan.model, "piece": text, "why": reason, "tokens": usage.output_tokens}


def whole_body(plan, choices, usage):
    text = "".join(part.text for part in choices[0].parts if part.kind == "text")
    return last_event(plan, text, choices[0].reason, usage)


class ToyWriter(Writer):
    def heartbeat(self):
        return b": ping\n\n"

    def _encode(self, event):
        match event:
            case Text():
                return [sse({"model": self._plan.model, "piece": event.text})]
            case Finish():
                self._reason = event.reason
            case End():
                return [sse(last_event(self._plan, "", self._reason, event.usage))]
            case Failure():
                return [sse(error_body(event.error))]
        return []


def write_request(conversation, dialogue, target):
    return {"model": target.model, "say": dialogue.messages[-1].text, "stream": conversation.delivery.stream}


class ToyRepair(Repair):
    def _repair_event(self, payload):
        self.meter.take({"output_tokens": payload.value.get("tokens")})
        self.has_output, self.is_over = True, "why" in payload.value
        return [payload]

    def as_stream(self, body):
        return [body]


class ToyReader(Reader):
    def take(self, event):
        choice = self._reply.choice()
        choice.text(event["piece"])
        if "why" in event:
            choice.reason = event["why"]


def upstream_url(base, call):
    return at_path("count" if call.counts_tokens else "talk")(base, call)


TALK = Operation(
    name="toy",
    routes={"/toy/talk": {}},
    reply=ReplyFormat(ToyWriter, whole_body, error_body, failure_event),
    span_name="chat",
    task="generate",
    read=read,
    input_param="say",
    request_model=ToyRequest,
    counting=TokenCounting(("/toy/count",), lambda count: {"tokens": count}),
    relay=RelayFormat(upstream_url, ToyRepair, write_request, ToyReader),
)
TOY = Protocol(
    operations=(TALK,),
    upstream=UpstreamApi("toy", TALK.name, headers=lambda key: {"x-toy-key": key} if key else {}),
    model_list=ModelList(lambda model: {"toy": model.name}, lambda models: {"toys": models}),
    is_its_client=lambda signs: "x-toy-key" in signs.headers,
    key_header="x-toy-key",
)
