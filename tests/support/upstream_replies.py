"""What well-behaved upstreams send, written without the code under test, and the official SDKs reading bytes."""

import json

import anthropic
import httpx2
import openai

MODEL = "big-7"
SIGNATURE = "c2lnbmVk"
THOUGHT, TEXT, CALLS = "Two files.", "Reading 한글.", [("read", {"path": "a"}), ("read", {"path": "b c"})]
PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 64, 20
DONE = b"data: [DONE]\n\n"


def sse(*values, named=False):
    names = [f"event: {value['type']}\n" if named else "" for value in values]
    lines = (
        f"{name}data: {json.dumps(value, ensure_ascii=False)}\n\n" for name, value in zip(names, values, strict=True)
    )
    return "".join(lines).encode()


def values_in(wire):
    """For a stream whose lines end in LF."""
    return [json.loads(line[6:]) for line in wire.split(b"\n") if line.startswith(b"data: {")]


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def chunk(delta=None, reason=None, index=0):
    head = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    return head | {"choices": [{"index": index, "delta": delta or {}, "finish_reason": reason}]}


def call_piece(index, arguments, id=None, name=None):
    piece = {"index": index, "function": {"arguments": arguments} | ({"name": name} if name else {})}
    return chunk({"tool_calls": [piece | ({"id": id, "type": "function"} if id else {})]})


_CHAT_USAGE = {
    "prompt_tokens": PROMPT_TOKENS,
    "completion_tokens": OUTPUT_TOKENS,
    "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
    "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
}


def _chat(thought, text, calls):
    events = [chunk({"role": "assistant", "content": ""})]
    events += [chunk({"reasoning": half}) for half in halves(thought)] + [
        chunk({"content": half}) for half in halves(text)
    ]
    bodies = []
    for index, (name, arguments) in enumerate(calls):
        events.append(call_piece(index, "", f"call_{index}", name))
        events += [call_piece(index, half) for half in halves(json.dumps(arguments))]
        function = {"name": name, "arguments": json.dumps(arguments)}
        bodies.append({"id": f"call_{index}", "type": "function", "function": function})
    reason = "tool_calls" if calls else "stop"
    events += [chunk(reason=reason), chunk() | {"choices": [], "usage": _CHAT_USAGE}]
    message = {"role": "assistant", "content": text, "reasoning": thought, "tool_calls": bodies or None}
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    return events, chunk() | {"object": "chat.completion", "choices": choices, "usage": _CHAT_USAGE}


def _item(index, kind, text, name):
    """An item's events, and the whole of it."""
    id = f"{kind}_{index}"
    place = {"item_id": id, "output_index": index}
    if kind in ("function_call", "custom_tool_call"):
        field = "arguments" if kind == "function_call" else "input"
        stem = f"response.{kind}_{field}"
        whole = {"type": kind, "id": id, "call_id": f"call_{index}", "name": name, field: text, "status": "completed"}
        opening = whole | {field: "", "status": "in_progress"}
        events = [{"type": f"{stem}.delta", **place, "delta": half} for half in halves(text)]
        events.append({"type": f"{stem}.done", **place, field: text, "name": name})
    else:
        stem, part_stem, holder, part = {
            "message": ("output_text", "content_part", "content", {"type": "output_text", "annotations": []}),
            "reasoning": ("reasoning_text", "content_part", "content", {"type": "reasoning_text"}),
            "summary": ("reasoning_summary_text", "reasoning_summary_part", "summary", {"type": "summary_text"}),
        }[kind]
        place[f"{holder}_index"] = 0
        scores = {"logprobs": []} if kind == "message" else {}
        head = {"type": "message", "role": "assistant"} if kind == "message" else {"type": "reasoning", "summary": []}
        opening = head | {"id": id, holder: [], "status": "in_progress"}
        whole = opening | {holder: [part | {"text": text}], "status": "completed"}
        whole |= {} if kind == "message" else {"encrypted_content": SIGNATURE}
        events = [
            {"type": f"response.{part_stem}.added", **place, "part": part | {"text": ""}},
            *({"type": f"response.{stem}.delta", **place, "delta": half, **scores} for half in halves(text)),
            {"type": f"response.{stem}.done", **place, "text": text, **scores},
            {"type": f"response.{part_stem}.done", **place, "part": part | {"text": text}},
        ]
    added = {"type": "response.output_item.added", "output_index": index, "item": opening}
    return [added, *events, {"type": "response.output_item.done", "output_index": index, "item": whole}], whole


def response_events(items, id="resp_up"):
    """`items` are of a kind, a text and a name."""
    made = [_item(index, *item) for index, item in enumerate(items)]
    opening = {"id": id, "object": "response", "created_at": 1, "model": MODEL, "status": "in_progress", "output": []}
    opening |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    usage = {
        "input_tokens": PROMPT_TOKENS,
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS, "cache_write_tokens": 0},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
    }
    whole = opening | {"status": "completed", "output": [item for _, item in made], "usage": usage}
    events = [
        *({"type": f"response.{name}", "response": opening} for name in ("created", "in_progress")),
        *(event for events, _ in made for event in events),
        {"type": "response.completed", "response": whole},
    ]
    return json.loads(json.dumps([event | {"sequence_number": number} for number, event in enumerate(events)]))


def _responses(thought, text, calls):
    items = [("reasoning", thought, None)] * bool(thought) + [("message", text, None)] * bool(text)
    events = response_events(items + [("function_call", json.dumps(arguments), name) for name, arguments in calls])
    return events, events[-1]["response"]


def _anthropic(thought, text, calls):
    blocks = [{"type": "thinking", "thinking": thought, "signature": SIGNATURE}] * bool(thought)
    blocks += [{"type": "text", "text": text}] * bool(text)
    blocks += [
        {"type": "tool_use", "id": f"call_{i}", "name": name, "input": each} for i, (name, each) in enumerate(calls)
    ]
    usage = {"input_tokens": PROMPT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
    message = {"id": "msg_up", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    events = [{"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 0}}}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        if (kind := block["type"]) == "tool_use":
            opening = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(json.dumps(block["input"]))]
        else:
            opening = {name: value if name == "type" else "" for name, value in block.items()}
            deltas = [{"type": f"{kind}_delta", kind: half} for half in halves(block[kind])]
            deltas += [{"type": "signature_delta", "signature": SIGNATURE}] * (kind == "thinking")
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    usage |= {"output_tokens": OUTPUT_TOKENS}
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return events, message | stop | {"content": blocks, "usage": usage}


def _gemini(thought, text, calls):
    def body(parts, **more):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **more}], "modelVersion": MODEL}

    parts = [{"text": half, "thought": True} for half in halves(thought)] + [{"text": half} for half in halves(text)]
    parts += [
        {"functionCall": {"name": name, "args": arguments}} | ({} if index else {"thoughtSignature": SIGNATURE})
        for index, (name, arguments) in enumerate(calls)
    ]
    usage = {"promptTokenCount": PROMPT_TOKENS, "cachedContentTokenCount": CACHED_TOKENS}
    usage = {"usageMetadata": usage | {"candidatesTokenCount": OUTPUT_TOKENS}}
    events = [*(body([part]) for part in parts), body([{"text": ""}], finishReason="STOP") | usage]
    return events, body(parts, finishReason="STOP") | usage


def reply(protocol, thought=THOUGHT, text=TEXT, calls=CALLS):
    """Its events, and the same as one body."""
    writers = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "gemini": _gemini}
    return writers[protocol](thought, text, calls)


def stream_of(protocol, events):
    return sse(*events, named=protocol in ("responses", "anthropic")) + DONE * (protocol == "chat")


def stream(protocol, **said):
    return stream_of(protocol, reply(protocol, **said)[0])


def usage_in(protocol, body):
    """The prompt's tokens, those of them that were cached, and the output's."""
    usage = body.get("usage") or body["usageMetadata"]
    if protocol == "chat":
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
    if protocol == "responses":
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    if protocol == "anthropic":
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached, usage["output_tokens"]
    return usage["promptTokenCount"], usage["cachedContentTokenCount"], usage["candidatesTokenCount"]


def sdk_reading(wire, sdk=openai.OpenAI):
    """An official client whose server answers everything with `wire`."""
    answer = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=wire, headers={"content-type": "text/event-stream"})
    )
    return sdk(api_key="unused", base_url="http://upstream.invalid", http_client=httpx2.Client(transport=answer))


def response_by_sdk(wire):
    with sdk_reading(wire).responses.stream(model="m", input="Hi") as events:
        return events.get_final_response()


def completion_by_sdk(wire):
    with sdk_reading(wire).chat.completions.stream(model="m", messages=[]) as events:
        return events.get_final_completion()


def message_by_sdk(wire):
    with sdk_reading(wire, anthropic.Anthropic).messages.stream(model="m", messages=[], max_tokens=9) as events:
        return events.get_final_message()
