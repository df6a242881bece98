"""The client side: streamed Chat requests, checked as they arrive."""

import asyncio
import time
from dataclasses import dataclass

import aiohttp
import orjson


@dataclass
class Reply:
    first_text_s: float
    tokens: int
    events: int


async def _stream(session, url, index, tokens):
    request = {
        "model": "tiny",
        "messages": [{"role": "user", "content": f"Tell me story number {index}."}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, first_text_s, body = time.perf_counter(), None, bytearray()
    async with session.post(f"{url}/v1/chat/completions", json=request) as response:
        response.raise_for_status()
        async for data in response.content.iter_any():
            body += data
            if first_text_s is None and _text_of(_chunks(body)):
                first_text_s = time.perf_counter() - started
    return first_text_s, body


def _chunks(body):
    return [orjson.loads(event[6:]) for event in body.split(b"\n\n")[:-1] if event.startswith(b"data: {")]


def _text_of(chunks):
    return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])


def _checked(first_text_s, body, tokens):
    chunks = _chunks(body)
    made = chunks[-1]["usage"]["completion_tokens"]
    if made != tokens or len(_text_of(chunks)) < tokens or not body.endswith(b"data: [DONE]\n\n"):
        raise RuntimeError(f"a reply of {made} tokens and {len(_text_of(chunks))} characters, for {tokens} asked")
    return Reply(first_text_s, made, len(chunks))


async def _run(url, streams, tokens, repeats):
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=900)
    ) as session:
        results = []
        for repeat in range(repeats):
            first = repeat * streams
            results += await asyncio.gather(*(_stream(session, url, first + i, tokens) for i in range(streams)))
        return results


def run_load(url, streams, tokens, repeats=1):
    """Returns the replies, and the seconds until the last one ended."""
    started = time.perf_counter()
    results = asyncio.run(_run(url, streams, tokens, repeats))
    elapsed = time.perf_counter() - started
    return [_checked(*result, tokens) for result in results], elapsed
