"""Each new grammar is compiled once, under limits, before any engine sees it."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from cachetools import LRUCache

from deployments.ingress.sandbox import MEMORY_BYTES, OverLimit, Sandbox
from gateway.config import Limits
from gateway.conversation import Constraint
from gateway.errors import GatewayError
from gateway.tokenizer import Tokenizer

_VERDICTS = 4096
_TOO_COSTLY = "too costly"

# Their own, so that slow grammars cannot take the threads that tokenize.
GRAMMAR_THREADS = ThreadPoolExecutor(64, "grammar")


class GrammarTrials:
    def __init__(self) -> None:
        self._compilers: dict[str, Any] = {}
        self._verdicts: LRUCache[tuple[Any, ...], str | None] = LRUCache(_VERDICTS)
        self._lock = threading.Lock()
        self.limit_s = Limits().grammar_s

    def for_model(self, name: str, tokenizer: Tokenizer) -> Callable[[Constraint], str | None]:
        """The function says why a constraint cannot be used."""
        from gateway.formats.vllm_grammars import compiler_for

        self._compilers[name] = compiler_for(tokenizer)
        return partial(self._problem, name)

    def start(self) -> None:
        """After the last `for_model`."""
        if self._compilers:
            self._compile(next(iter(self._compilers)), "json_schema", '{"$ref":"#"}')  # loads all that a trial needs
            self._sandbox = Sandbox(self._compile)

    def _compile(self, model: str, kind: Any, value: str) -> str | None:
        from gateway.formats.vllm_grammars import compile_problem

        return compile_problem(Constraint(kind, value), self._compilers[model])

    def _problem(self, model: str, constraint: Constraint) -> str | None:
        key = (model, self.limit_s, constraint.kind, hashlib.sha256(constraint.value.encode()).digest())
        with self._lock:
            verdict = self._verdicts.get(key, "")
        if verdict == "":
            try:
                verdict = self._sandbox.run(self.limit_s, model, constraint.kind, constraint.value)
            except OverLimit:
                verdict = _TOO_COSTLY
            with self._lock:
                self._verdicts[key] = verdict
        if verdict == _TOO_COSTLY:
            message = f"The schema or grammar does not compile in {self.limit_s:g} s and {MEMORY_BYTES >> 30} GiB."
            raise GatewayError(message, 400, "request_too_complex")
        return verdict
