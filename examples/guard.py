"""A guard that redacts email addresses. With `make serve` running: .venv/bin/python examples/guard.py

Then add `guards: [{name: emails, app: redact-emails}]` to the gateway's config, and apply it.
"""

import re

import ray
from ray import serve

# It starts only where a word does, so that a long word is scanned once.
EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]++@[\w-]++(?:\.[\w-]++)+")


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=100)
class RedactEmails:
    async def __call__(self, request):
        texts = [EMAIL.sub("[EMAIL]", text) for text in request["texts"]]
        if texts == request["texts"]:
            return {"action": "NONE"}
        return {"action": "GUARDRAIL_INTERVENED", "texts": texts}


app = RedactEmails.bind()

if __name__ == "__main__":
    ray.init(address="auto", log_to_driver=False)
    serve.run(app, name="redact-emails", route_prefix=None)
