"""Coding agents' side of a load: each resends its tools and its history, which grows by a call and its result."""

import asyncio
import itertools
import json
import sysconfig
import time
from pathlib import Path

import orjson

from benchmarks.load import checked, client_session, stream
from benchmarks.wire import PROTOCOLS

_CHAT = PROTOCOLS["Chat"]
_RESULT_CHARACTERS = 700
_SYSTEM_CHARACTERS = 4000
_VERBS = ("read", "write", "search", "list", "delete")
_THINGS = ("file", "folder", "issue", "test")
_VERDICT = {
    "type": "object",
    "properties": {"is_done": {"type": "boolean"}, "next": {"enum": ["read", "edit", "test"]}},
    "required": ["is_done", "next"],
    "additionalProperties": False,
}


def _tool(verb, thing):
    arguments = {
        "path": {"type": "string", "description": f"The {thing} to {verb}, relative to the project's root."},
        "limit": {"type": "integer", "description": "The most lines to return."},
        "format": {"type": "string", "enum": ["text", "json"]},
    }
    function = {
        "name": f"{verb}_{thing}",
        "description": f"Use this to {verb} a {thing} of the project. It fails if the {thing} is outside the project.",
        "parameters": {"type": "object", "properties": arguments, "required": ["path"]},
    }
    return {"type": "function", "function": function}


TOOLS = [_tool(verb, thing) for verb in _VERBS for thing in _THINGS]


class Steps:
    """This makes an agent's steps, whose results are pieces of Python's own library. No piece comes twice."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._text = "".join(file.read_text() for file in files)
        self._numbers = itertools.count()
        self.system = {"role": "system", "content": self._text[-_SYSTEM_CHARACTERS:]}

    def next(self):
        number = next(self._numbers)
        start = number * _RESULT_CHARACTERS % (len(self._text) - _RESULT_CHARACTERS)
        function = {"name": "read_file", "arguments": json.dumps({"path": f"src/part_{number}.py", "limit": 20})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        return [
            {"role": "assistant", "content": f"Next I will read part {number}.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": self._text[start : start + _RESULT_CHARACTERS]},
        ]

    def history(self, tokens, earlier=()):
        """Return a conversation of at least that many tokens, which goes on from `earlier`."""
        messages = list(earlier) or [self.system]
        messages.append({"role": "user", "content": f"Mend fault number {next(self._numbers)}."})
        while (missing := tokens - self._count(messages)) > 0:
            for _ in range(1 + missing // _RESULT_CHARACTERS * 2):
                messages += self.next()
        return messages

    def _count(self, messages):
        return len(self._tokenizer.apply_chat_template(messages, tools=TOOLS, return_dict=False))

    def bodies(self, history, turns, reply_tokens):
        """Return the requests of an agent's next turns. They are encoded ahead, so that the client takes little CPU."""
        bodies = []
        for _ in range(turns):
            history += self.next()
            bodies.append(orjson.dumps(_CHAT.request("", reply_tokens) | {"messages": history, "tools": TOOLS}))
        return bodies


async def _ask_for_json(session, url):
    response_format = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": _VERDICT}}
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Is the work done?"}], "temperature": 0}
    # `vllm serve` lets a model write any amount of white space between two values, so the reply may be cut.
    request |= {"response_format": response_format, "max_tokens": 30}
    async with session.post(url + _CHAT.path, json=request, raise_for_status=True) as response:
        text = (await response.json())["choices"][0]["message"]["content"]
    if not text.startswith("{"):
        raise RuntimeError(f"a reply that is not JSON: {text}")


async def _run(url, bodies_of_agents, asks_for_json):
    async with client_session() as session:

        async def work(bodies):
            return [await stream(session, url, _CHAT, body) for body in bodies]

        agents = asyncio.gather(*map(work, bodies_of_agents))
        if asks_for_json:
            await _ask_for_json(session, url)
        return await agents


def run_agents(url, bodies_of_agents, reply_tokens, asks_for_json=False):
    """Have all agents work at once. Return the replies, and the seconds until the last one ended."""
    started = time.perf_counter()
    results = asyncio.run(_run(url, bodies_of_agents, asks_for_json))
    elapsed = time.perf_counter() - started
    return [checked(_CHAT, *result, reply_tokens) for turns in results for result in turns], elapsed
