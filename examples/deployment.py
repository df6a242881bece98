"""Another Serve deployment that calls raygate. With `make serve` running: .venv/bin/python examples/deployment.py"""

import ray
from ray import serve

from deployments.client import AsyncClient


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Geographer:
    def __init__(self):
        self.gateway = AsyncClient()

    async def capital(self, country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        async with self.gateway.chat_stream(model="chat", messages=messages, temperature=0, max_tokens=12) as stream:
            async for chunk in stream:
                yield chunk["choices"][0]["delta"].get("content", "")


ray.init(address="auto", log_to_driver=False)
geographer = serve.run(Geographer.bind(), name="geographer", route_prefix=None)
try:
    print("".join(geographer.options(stream=True).capital.remote("France")), flush=True)
finally:
    serve.delete("geographer")  # Serve lets it drain for half a minute
