"""The ingress has each new grammar compiled once, under limits, and remembers the result."""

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
from msgspec import convert, msgpack

from deployments.util.sandbox import MEMORY_BYTES, OverLimit, Sandbox
from gateway.config.live import Limits
from gateway.conversation import Constraint, Grammar
from gateway.errors import GatewayError, UnusableSchema, too_complex
from gateway.postprocess.vocabulary import all_tokens
from gateway.tokenizer import Tokenizer

Result = TypeVar("Result")

_RESULTS_BYTES = 128 << 20
_RESULT_TTL_S = 3600
_COMPILES_AT_ONCE = 4
_COMPILES_OF_ONE_KEY = 2
_TOO_COSTLY = "too costly"

# Compiling gives a grammar, or the reason why there is none.
_Compiled = Grammar | str


class _NotCompiled(GatewayError):
    """Work has met a new grammar in a thread that may not compile, so `run` starts it again in one that may."""


class GrammarChecker:
    """Each ingress replica has one checker. It starts the sandbox, and limits how many grammars compile at once."""

    def __init__(self) -> None:
        self.limit_s = Limits().grammar_s

        self._lock = threading.Lock()  # it guards the next three
        self._sandbox: Sandbox | None = None
        # This has each function that `for_model` gave and that is still held, with its encoded vocabulary.
        self._in_use: WeakKeyDictionary[partial[Grammar], bytes] = WeakKeyDictionary()
        self._results: TTLCache[tuple[Any, ...], _Compiled] = TTLCache(_RESULTS_BYTES, _RESULT_TTL_S, getsizeof=_size)

        self._this_thread = threading.local()
        self._compile_threads = ThreadPoolExecutor(_COMPILES_AT_ONCE, "grammar", initializer=self._allow_compiling)
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_COMPILES_OF_ONE_KEY))

    async def run(self, work: Callable[[], Result], key: str) -> Result:
        """Run, in a thread, work that calls a function from `for_model`.

        Only work that meets a new grammar waits behind other work.
        """
        with suppress(_NotCompiled):
            return await asyncio.to_thread(work)

        turn = self._turns[key]
        await turn.acquire()
        compiling = asyncio.get_running_loop().run_in_executor(self._compile_threads, work)
        # A compilation goes on though its client has left, so it keeps its turn until it ends.
        compiling.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(compiling)

    def for_model(self, tokenizer: Tokenizer) -> Callable[[Constraint], Grammar]:
        """Return a function that compiles a constraint for this model, or raises UnusableSchema.

        The model's vocabulary stays loaded in the sandbox for as long as the caller holds that function.
        """
        encoded = msgpack.encode([all_tokens(tokenizer), tokenizer.eos_token_id])
        check = partial(self._grammar_for, hashlib.sha256(encoded).hexdigest())
        with self._lock:
            self._in_use[check] = encoded
            # It starts with the first model, so that no request waits for that.
            if self._sandbox is None:
                self._sandbox = Sandbox("deployments.grammar.worker")
            self._sandbox.set_up({held.args[0]: tokens for held, tokens in self._in_use.items()})
        return check

    def stop(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    def _allow_compiling(self) -> None:
        self._this_thread.may_compile = True

    def _grammar_for(self, vocabulary: str, constraint: Constraint) -> Grammar:
        digest = hashlib.sha256(constraint.value.encode()).digest()
        cache_key = (vocabulary, self.limit_s, constraint.kind, digest)
        with self._lock:
            result = self._results.get(cache_key)
        if result is None:
            result = self._compile(vocabulary, constraint)
            with self._lock:
                self._results[cache_key] = result

        if result == _TOO_COSTLY:
            message = f"The schema or grammar does not compile within {self.limit_s:g} s and {MEMORY_BYTES >> 30} GiB."
            raise too_complex(message)
        if isinstance(result, str):
            raise UnusableSchema(result)
        return result

    def _compile(self, vocabulary: str, constraint: Constraint) -> _Compiled:
        if not hasattr(self._this_thread, "may_compile"):
            raise _NotCompiled("The grammar has not been compiled yet.")
        assert self._sandbox, "`for_model` has started it"
        try:
            answer = self._sandbox.run(self.limit_s, vocabulary, constraint.kind, constraint.value)
        except OverLimit:
            return _TOO_COSTLY
        if isinstance(answer, str):
            return answer
        return convert(answer, Grammar)


def _size(result: _Compiled) -> int:
    """Return about how many bytes a result takes, but never more than the cache could hold."""
    if isinstance(result, str):
        text_bytes = sys.getsizeof(result)
    else:
        text_bytes = sys.getsizeof(result.constraint.value) + sys.getsizeof(result.lark)
    return min(1024 + text_bytes, _RESULTS_BYTES)
