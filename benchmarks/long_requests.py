"""An agent's streamed requests of about 10,000 tokens, with 20 tools, as Chat and in Anthropic's protocol."""

import json

import orjson

from benchmarks.agent_load import TOOLS, Steps

_STEPS = 36  # calls, each with its result


def _as_chat(system, task, turns, question):
    messages = [system, task, *(message for turn in turns for message in turn), question]
    return {"messages": messages, "tools": TOOLS, "stream_options": {"include_usage": True}}


def _as_anthropic(system, task, turns, question):
    messages = [task]
    for said, result in turns:
        (call,) = said["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        use = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}
        outcome = {"type": "tool_result", "tool_use_id": call["id"], "content": result["content"]}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": said["content"]}, use]})
        messages.append({"role": "user", "content": [outcome]})
    messages[-1]["content"].append({"type": "text", "text": question["content"]})
    tools = [
        {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
        for function in (tool["function"] for tool in TOOLS)
    ]
    return {"system": system["content"], "messages": messages, "tools": tools}


def long_requests(name, count, reply_tokens):
    """Return encoded requests in the protocol of that name. They share a history, and differ in their last words."""
    steps = Steps(tokenizer=None)
    task = {"role": "user", "content": "Mend the fault."}
    turns = [steps.next() for _ in range(_STEPS)]
    write = {"Chat": _as_chat, "Anthropic": _as_anthropic}[name]
    head = {"model": "tiny", "stream": True, "max_tokens": reply_tokens}
    questions = [{"role": "user", "content": f"Now run test {number}."} for number in range(count)]
    return [orjson.dumps(head | write(steps.system, task, turns, question)) for question in questions]
