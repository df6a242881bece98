"""Each new grammar is compiled once, under limits, before any engine sees it."""

import asyncio
import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from cachetools import TTLCache

from deployments.grammar.sandbox import MEMORY_BYTES, OverLimit, Sandbox
from gateway.config.live import Limits
from gateway.config.models import ModelSpec
from gateway.conversation import Constraint
from gateway.errors import GatewayError

Result = TypeVar("Result")

_RESULTS, _RESULT_S = 4096, 3600
_TOKENIZER_SETTINGS = ("tokenizer", "tokenizer_revision", "revision", "trust_remote_code", "hf_token", "download_dir")
_TOO_COSTLY = "too costly"
_COMPILES_AT_ONCE, _OF_ONE_KEY = 4, 2


class _NotCompiled(GatewayError):
    pass


class GrammarChecker:
    def __init__(self) -> None:
        self._models: list[str] = []
        self._results: TTLCache[tuple[Any, ...], str | None] = TTLCache(_RESULTS, _RESULT_S)
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._compile_threads = ThreadPoolExecutor(
            _COMPILES_AT_ONCE, "grammar", setattr, (self._thread, "may_compile", True)
        )
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_OF_ONE_KEY))
        self.limit_s = Limits().grammar_s

    async def run(self, work: Callable[[], Result], key: str) -> Result:
        """For work that calls what `for_model` gave. Only if it meets a new grammar does it wait behind others."""
        with suppress(_NotCompiled):
            return await asyncio.to_thread(work)
        await (turn := self._turns[key]).acquire()
        compiling = asyncio.get_running_loop().run_in_executor(self._compile_threads, work)
        compiling.add_done_callback(lambda _: turn.release())  # a compilation goes on though its client has left
        return await asyncio.shield(compiling)

    def for_model(self, model: ModelSpec) -> Callable[[Constraint], str | None]:
        """The function says why a constraint cannot be used."""
        engine = {name: model.engine[name] for name in _TOKENIZER_SETTINGS if name in model.engine}
        self._models.append(ModelSpec(name=model.name, source=model.source, engine=engine).model_dump_json())
        return partial(self._problem, model.name)

    def start(self) -> None:
        """After the last `for_model`."""
        if self._models:
            self._sandbox = Sandbox("deployments.grammar.worker", RAYGATE_MODELS="\n".join(self._models))

    def _problem(self, model: str, constraint: Constraint) -> str | None:
        key = (model, self.limit_s, constraint.kind, hashlib.sha256(constraint.value.encode()).digest())
        with self._lock:
            result = self._results.get(key, "")
        if result == "":
            if not hasattr(self._thread, "may_compile"):
                raise _NotCompiled("The grammar has not been compiled yet.")
            try:
                result = self._sandbox.run(self.limit_s, model, constraint.kind, constraint.value)
            except OverLimit:
                result = _TOO_COSTLY
            with self._lock:
                self._results[key] = result
        if result == _TOO_COSTLY:
            message = f"The schema or grammar does not compile within {self.limit_s:g} s and {MEMORY_BYTES >> 30} GiB."
            raise GatewayError(message, 400, "request_too_complex")
        return result
