"""This program is the sandbox's helper, which compiles grammars."""

import gc
import traceback
from typing import Any

from msgspec import msgpack

from deployments.util.gc_tuning import return_free_memory
from deployments.util.imports import import_xgrammar_alone
from deployments.util.sandbox import serve
from gateway.conversation import Constraint, Grammar
from gateway.errors import UnusableSchema
from gateway.vllm_versions import may_patch

# Compiling these loads all that a call needs, so that no fork has to.
_WARM_UP_SCHEMAS = ('{"type":"array","items":{"$ref":"#"}}', '{"pattern":"a"}')


class _Compilers:
    """This holds a grammar compiler for each vocabulary that is in use."""

    def __init__(self) -> None:
        # These import xgrammar, so they must come after `main` has prepared the process.
        from gateway.formats.backends import grammar_for
        from gateway.formats.xgrammar_checks import compiler_for

        self._grammar_for = grammar_for
        self._compiler_for = compiler_for
        self._by_vocabulary: dict[str, Any] = {}

    def compile(self, vocabulary: str, kind: Any, value: str) -> Grammar | str:
        """Return a constraint's grammar, or the reason why it cannot be used."""
        if vocabulary not in self._by_vocabulary:
            return "the model's tokenizer did not load in the process that checks grammars"
        try:
            return self._grammar_for(Constraint(kind, value), self._by_vocabulary[vocabulary])
        except UnusableSchema as error:
            return str(error)
        except Exception as error:
            return f"building its grammar raised {type(error).__name__}"

    def keep_only(self, encoded: dict[str, bytes]) -> None:
        """Load these vocabularies and drop all others. Each is a list of tokens and the id of its end token."""
        for vocabulary in self._by_vocabulary.keys() - encoded.keys():
            del self._by_vocabulary[vocabulary]
        for vocabulary in encoded.keys() - self._by_vocabulary.keys():
            try:
                self._load(vocabulary, encoded[vocabulary])
            except Exception:
                traceback.print_exc()  # other models' grammars are still checked
        return_free_memory()

    def _load(self, vocabulary: str, encoded: bytes) -> None:
        self._by_vocabulary[vocabulary] = self._compiler_for(*msgpack.decode(encoded))
        for schema in _WARM_UP_SCHEMAS:
            self.compile(vocabulary, "json_schema", schema)


def main() -> None:
    gc.disable()  # it would slow the imports, and copy every page in a fork
    if may_patch():
        import_xgrammar_alone()

    compilers = _Compilers()
    serve(compilers.compile, set_up=compilers.keep_only)


if __name__ == "__main__":
    main()
