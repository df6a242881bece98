"""A schedule's batch and background responses begin before its faults, and take about as long."""

import contextlib
import json
import uuid

import openai

from tests.end_to_end.hosts.cluster import WORKERS, url_of
from tests.end_to_end.hosts.traffic import digits
from tests.support.keys import secret
from tests.support.scripted import script
from tests.support.server import eventually

_LINES = 150
_RESPONSES = 6


def _sdk(node, key):
    return openai.OpenAI(base_url=f"{url_of(node)}/v1", api_key=secret(key), timeout=30)


class StoredWork:
    """Each line and each response has an end user of its own, by which its usage is found."""

    def __init__(self, chance):
        self.expected = {}  # the text for each user
        self.results = []  # (user, text, usage), once they are collected
        with _sdk(chance.choice(WORKERS), "batch") as sdk:
            lines = [self._line(chance) for _ in range(_LINES)]
            file = sdk.files.create(file=("lines.jsonl", "\n".join(lines).encode()), purpose="batch")
            batch = sdk.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
            self._batch = batch.id

        self._responses = {}
        for index in range(_RESPONSES):
            user, prompt = self._new_prompt(chance, length=chance.randint(20, 60), pace_s=0.5)
            with _sdk(WORKERS[index % 2], "background") as sdk:
                response = sdk.responses.create(model="scripted", input=prompt, background=True, user=user)
                self._responses[user] = response.id

    def collect(self):
        with _sdk("head", "batch") as sdk:
            batch = _ended(lambda: sdk.batches.retrieve(self._batch), ("validating", "in_progress", "finalizing"))
            assert batch.status == "completed", batch
            assert batch.error_file_id is None, sdk.files.content(batch.error_file_id).text[:2000]
            for line in sdk.files.content(batch.output_file_id).text.splitlines():
                result = json.loads(line)
                body = result["response"]["body"]
                usage = (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"])
                self.results.append((result["custom_id"], body["choices"][0]["message"]["content"], usage))

        with _sdk("head", "background") as sdk:
            for user, id in self._responses.items():
                response = _ended(lambda id=id: sdk.responses.retrieve(id), ("queued", "in_progress"))
                assert response.status == "completed", response
                usage = (response.usage.input_tokens, response.usage.output_tokens)
                self.results.append((user, response.output_text, usage))

    def _line(self, chance):
        user, prompt = self._new_prompt(chance, length=chance.randint(4, 12), pace_s=0.5)
        body = {"model": "scripted", "messages": [{"role": "user", "content": prompt}], "max_tokens": 99, "user": user}
        return json.dumps({"custom_id": user, "method": "POST", "url": "/v1/chat/completions", "body": body})

    def _new_prompt(self, chance, length, pace_s):
        user = uuid.uuid4().hex
        self.expected[user] = digits(chance, length)
        return user, script(self.expected[user], pace_s=pace_s)


def _ended(read, running):
    def if_ended():
        with contextlib.suppress(openai.InternalServerError):  # The store may have only just returned.
            work = read()
            return work.status not in running and work

    return eventually(if_ended, timeout=180, period=1)
