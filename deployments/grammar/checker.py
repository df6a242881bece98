"""Each new grammar is compiled once, under limits, before any engine sees it."""

import asyncio
import hashlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cachetools import TTLCache
from msgspec import convert

from deployments.grammar.sandbox import MEMORY_BYTES, OverLimit, Sandbox
from gateway.config.live import Limits
from gateway.config.models import ModelSpec
from gateway.conversation import Constraint, Grammar
from gateway.errors import GatewayError, UnusableSchema, too_complex

Result = TypeVar("Result")

_RESULTS_BYTES, _RESULT_S = 128 << 20, 3600
_TOKENIZER_SETTINGS = ("tokenizer", "tokenizer_revision", "revision", "trust_remote_code", "hf_token", "download_dir")
_TOO_COSTLY = "too costly"
_COMPILES_AT_ONCE, _OF_ONE_KEY = 4, 2


class _NotCompiled(GatewayError):
    pass


class GrammarChecker:
    def __init__(self) -> None:
        self._in_use: WeakKeyDictionary[partial[Grammar], str] = WeakKeyDictionary()
        self._sandbox: Sandbox | None = None
        self._results: TTLCache[tuple[Any, ...], Grammar | str] = TTLCache(_RESULTS_BYTES, _RESULT_S, getsizeof=_size)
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

    def for_model(self, model: ModelSpec, fingerprint: str) -> Callable[[Constraint], Grammar]:
        """The function raises UnusableSchema. Its vocabulary stays loaded while it is held."""
        engine = {name: model.engine[name] for name in _TOKENIZER_SETTINGS if name in model.engine}
        settings = ModelSpec(name="any", source=model.source, engine=engine).model_dump_json()
        check = partial(self._compiled, hashlib.sha256(f"{fingerprint}{settings}".encode()).hexdigest())
        with self._lock:
            self._in_use[check] = settings
            if self._sandbox:
                self._send_vocabularies(self._sandbox)
        return check

    def _start(self) -> Sandbox | None:
        """Not before the first grammar, since the helper takes 500 MiB and many gateways never see one."""
        with self._lock:
            if self._sandbox is None and self._in_use:
                self._send_vocabularies(sandbox := Sandbox("deployments.grammar.worker"))
                self._sandbox = sandbox
            return self._sandbox

    def _send_vocabularies(self, sandbox: Sandbox) -> None:
        sandbox.set_up({check.args[0]: settings for check, settings in self._in_use.items()})

    def _compiled(self, vocabulary: str, constraint: Constraint) -> Grammar:
        key = (vocabulary, self.limit_s, constraint.kind, hashlib.sha256(constraint.value.encode()).digest())
        with self._lock:
            result = self._results.get(key, "")
        if result == "":
            if not hasattr(self._thread, "may_compile"):
                raise _NotCompiled("The grammar has not been compiled yet.")
            sandbox = self._start()
            assert sandbox, "the caller holds a vocabulary"
            try:
                answer = sandbox.run(self.limit_s, vocabulary, constraint.kind, constraint.value)
                result = answer if isinstance(answer, str) else convert(answer, Grammar)
            except OverLimit:
                result = _TOO_COSTLY
            with self._lock:
                self._results[key] = result
        if result == _TOO_COSTLY:
            message = f"The schema or grammar does not compile within {self.limit_s:g} s and {MEMORY_BYTES >> 30} GiB."
            raise too_complex(message)
        if isinstance(result, str):
            raise UnusableSchema(result)
        return result


def _size(result: Grammar | str) -> int:
    texts = [result] if isinstance(result, str) else [result.constraint.value, result.lark]
    return min(1024 + sum(map(sys.getsizeof, texts)), _RESULTS_BYTES)
