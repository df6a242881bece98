"""These clients keep long and short requests flowing through every node's port, and note all that they are told."""

import asyncio
import contextlib
import json
import random
import socket
import threading
import time
import uuid
from dataclasses import dataclass, field

import aiohttp

from deployments.util.sockets import notice_silence
from tests.end_to_end.hosts.cluster import NODES, url_of
from tests.end_to_end.hosts.host_header import HEADER
from tests.end_to_end.hosts.upstream import PACE_S
from tests.support.keys import bearer
from tests.support.scripted import script

HUNG_S = 60  # with no byte at all, though the gateway sends heartbeats
_LONG_CLIENTS = 4  # for each node
# A client must notice by itself that the host which it is connected to is gone.
_CLIENT_SILENCE_S = 40


@dataclass
class Call:
    entry: str  # the node whose port it went to
    model: str
    protocol: str
    key: str
    expected: str
    user: str = field(default_factory=lambda: uuid.uuid4().hex)
    began: float = field(default_factory=time.monotonic)
    ended: float = 0
    ingress: str | None = None  # known once the reply's headers have come
    status: int | None = None
    text: str = field(default="", repr=False)
    arrivals: list = field(default_factory=list, repr=False)  # the time of each piece of text
    usage: tuple | None = None  # input and output tokens
    is_finished: bool = False
    error: object = None  # in the protocol's own form
    break_: str | None = None  # how the connection broke

    @property
    def is_whole(self):
        return self.is_finished and self.text == self.expected and not self.error and not self.break_

    def request(self):
        prompt = self.expected
        if self.model == "scripted":
            prompt = script(self.expected, pace_s=PACE_S)
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 999}
        body["stream"] = True
        if self.protocol == "anthropic":
            return "/v1/messages", body | {"metadata": {"user_id": self.user}}
        return "/v1/chat/completions", body | {"user": self.user, "stream_options": {"include_usage": True}}

    def take(self, line):
        if line.startswith(b"data: [DONE]"):
            self.is_finished = True
        if not line.startswith(b"data: {"):
            return
        event = json.loads(line[6:])
        self.error = self.error or event.get("error")
        if self.protocol == "anthropic":
            self._take_anthropic(event)
            return
        for choice in event.get("choices", ()):
            self._take_text(choice["delta"].get("content"))
        if event.get("usage"):
            self.usage = (event["usage"]["prompt_tokens"], event["usage"]["completion_tokens"])

    def _take_anthropic(self, event):
        self._take_text(event.get("delta", {}).get("text"))
        if event["type"] == "message_delta":
            usage = event["usage"]
            self.usage = (usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0), usage["output_tokens"])
        if event["type"] == "message_stop":
            self.is_finished = True

    def _take_text(self, text):
        if text:
            self.text += text
            self.arrivals.append(time.monotonic())


@dataclass
class HealthReading:
    began: float
    ended: float
    ingress: str
    status: int
    report: dict


def _watchful_socket(address):
    family, kind, protocol, *_ = address
    connection = socket.socket(family, kind, protocol)
    notice_silence(connection, _CLIENT_SILENCE_S, probe_s=2)
    return connection


class Traffic(threading.Thread):
    def __init__(self, seed):
        super().__init__()
        self._chance = random.Random(seed)
        self._is_over = False
        self.calls = []
        self.health = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_over = True
        self.join()

    def run(self):
        asyncio.run(self._run())

    async def _run(self):
        connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_watchful_socket)
        timeout = aiohttp.ClientTimeout(sock_connect=3, sock_read=HUNG_S)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout, headers=bearer("live")) as self._session,
            asyncio.TaskGroup() as self._tasks,
        ):
            for entry in NODES:
                self._tasks.create_task(self._read_health(entry))
                for _ in range(_LONG_CLIENTS):
                    self._tasks.create_task(self._call_in_turn(entry))
                self._tasks.create_task(self._call_every_second(entry))

    async def _call_in_turn(self, entry):
        while not self._is_over:
            await self._call(entry, self._chance.randint(20, 50))
            await asyncio.sleep(0.2)

    async def _call_every_second(self, entry):
        """Send short requests whatever has become of the earlier ones, since a stuck client would show nothing more."""
        while not self._is_over:
            self._tasks.create_task(self._call(entry, 2))
            await asyncio.sleep(1)

    async def _call(self, entry, length):
        model = self._chance.choice(["scripted", "scripted", "echo"])
        protocol = self._chance.choice(["chat", "anthropic"])
        call = Call(entry, model, protocol, self._chance.choice(["live", "unbudgeted"]), digits(self._chance, length))
        path, body = call.request()
        try:
            async with self._session.post(url_of(entry) + path, json=body, headers=bearer(call.key)) as response:
                call.status = response.status
                call.ingress = response.headers.get(HEADER)
                if response.status != 200:
                    call.error = await response.text()
                async for line in response.content:
                    call.take(line)
        except aiohttp.SocketTimeoutError:
            call.break_ = "hung"
        except (aiohttp.ClientError, OSError) as error:
            call.break_ = type(error).__name__
        call.ended = time.monotonic()
        self.calls.append(call)

    async def _read_health(self, entry):
        while not self._is_over:
            began = time.monotonic()
            try:
                async with asyncio.timeout(5), self._session.get(f"{url_of(entry)}/health") as response:
                    if HEADER in response.headers:
                        report = await response.json()
                        ingress = response.headers[HEADER]
                        self.health.append(HealthReading(began, time.monotonic(), ingress, response.status, report))
            except (aiohttp.ClientError, OSError):
                pass
            await asyncio.sleep(2)


@dataclass
class StatusReading:
    began: float
    ended: float
    node: str  # where the command ran
    report: dict | None
    complaint: str


class StatusReader(threading.Thread):
    """This runs `raygate status` again and again: on the head, or on a worker while the head is the one in trouble."""

    def __init__(self, cluster, node):
        super().__init__()
        self._cluster = cluster
        self._node = node
        self._is_over = threading.Event()
        self.readings = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self.join()

    def run(self):
        while not self._is_over.wait(8):
            began = time.monotonic()
            done = self._cluster.raygate("status", "--json", node=self._node, timeout=None)
            report = None
            with contextlib.suppress(ValueError):
                report = json.loads(done.stdout)
            self.readings.append(StatusReading(began, time.monotonic(), self._node, report, done.stderr))


def digits(chance, length):
    """Return a text that has a token for each character."""
    return "".join(chance.choices("0123456789", k=length))
