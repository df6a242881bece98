"""The client side: streamed requests, checked as they arrive."""

import asyncio
import secrets
import time
from dataclasses import dataclass

import aiohttp
import orjson

from benchmarks.wire import PROTOCOLS

KEY = f"sk-{secrets.token_hex(32)}"  # for a peer that insists on one


@dataclass
class Reply:
    first_text_s: float
    tokens: int
    events: int


def client_session(**options):
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=900),
        headers={"authorization": f"Bearer {KEY}", "content-type": "application/json"},
        **options,
    )


async def stream(session, url, protocol, request):
    """Send an encoded request. Return the seconds until its first text, and the reply's body."""
    started, first_text_s, body = time.perf_counter(), None, bytearray()
    async with session.post(url + protocol.path, data=request) as response:
        response.raise_for_status()
        async for data in response.content.iter_any():
            body += data
            if first_text_s is None and any(map(protocol.text, _events(body))):
                first_text_s = time.perf_counter() - started
    return first_text_s, body


def _events(body):
    return [orjson.loads(line[6:]) for line in body.split(b"\n")[:-1] if line.startswith(b"data: {")]


def checked(protocol, first_text_s, body, tokens):
    events = _events(body)
    made, text = protocol.tokens(events), "".join(map(protocol.text, events))
    lacks_text = tokens > 1 and len(text) < tokens  # a random model's only token may be half of a character
    if made != tokens or lacks_text:
        raise RuntimeError(f"a reply of {made} tokens and {len(text)} characters, for {tokens} asked")
    return Reply(first_text_s, made, len(events))


async def _run(url, protocol, streams, tokens, repeats, script):
    async with client_session() as session:
        results = []
        for repeat in range(repeats):
            questions = [f"Tell me story number {repeat * streams + i}.{script}" for i in range(streams)]
            requests = [orjson.dumps(protocol.request(question, tokens)) for question in questions]
            results += await asyncio.gather(*(stream(session, url, protocol, request) for request in requests))
        return results


def run_load(url, streams, tokens, repeats=1, name="Chat", script=""):
    """Returns the replies, and the seconds until the last one ended."""
    protocol, started = PROTOCOLS[name], time.perf_counter()
    results = asyncio.run(_run(url, protocol, streams, tokens, repeats, script))
    elapsed = time.perf_counter() - started
    return [checked(protocol, *result, tokens) for result in results], elapsed
