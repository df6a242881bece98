"""This upstream says its prompt back slowly, one character to a token. It runs on the host of Redis."""

import asyncio
import json

from aiohttp import web

PORT = 9000
PACE_S = 0.25
PROMPT_TOKENS = 7


def _event(**fields):
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "echo", "choices": []} | fields
    return f"data: {json.dumps(chunk)}\n\n".encode()


async def _echo(request):
    text = (await request.json())["messages"][-1]["content"]
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for character in text:
        await response.write(_event(choices=[{"index": 0, "delta": {"content": character}, "finish_reason": None}]))
        await asyncio.sleep(PACE_S)

    # A local model's count has its end token too.
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(text) + 1}
    await response.write(_event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}], usage=usage))
    await response.write(b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _echo)
    web.run_app(app, port=PORT, handler_cancellation=True, print=None)
