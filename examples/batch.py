"""A batch of prompts from Python. With `make serve` running: .venv/bin/python examples/batch.py"""

import asyncio

from deployments.client import AsyncClient

QUESTIONS = [f"What is the capital of {country}?" for country in ("France", "Japan", "Egypt")]


async def main():
    client = AsyncClient()
    # Sent together, they share the engine's batch.
    replies = await asyncio.gather(
        *(
            client.chat(model="chat", messages=[{"role": "user", "content": question}], temperature=0, max_tokens=12)
            for question in QUESTIONS
        )
    )
    for question, reply in zip(QUESTIONS, replies, strict=True):
        print(question, "->", reply["choices"][0]["message"]["content"])


asyncio.run(main())
