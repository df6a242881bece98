"""This program is the sandbox's helper, which compiles grammars."""

import gc
import os
import traceback
from typing import Any

from deployments.util.imports import hide_torch_from_transformers
from deployments.util.sandbox import serve
from gateway.config.models import ModelSpec
from gateway.conversation import Constraint, Grammar
from gateway.errors import UnusableSchema
from gateway.tokenizer import forget_tokenizers, tokenizer_of

# Compiling these loads all that a call needs, so that no fork has to.
_WARM_UP_SCHEMAS = ('{"type":"array","items":{"$ref":"#"}}', '{"pattern":"a"}')


class _Compilers:
    """This holds a grammar compiler for each vocabulary that is in use."""

    def __init__(self) -> None:
        # These import vLLM and transformers, so they must come after `main` has prepared the process.
        from gateway.formats.backends import grammar_for
        from gateway.formats.vllm_grammars import compiler_for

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

    def keep_only(self, settings: dict[str, str]) -> None:
        """Load these vocabularies and drop all others. `settings` has a model, in JSON, for each."""
        for vocabulary in self._by_vocabulary.keys() - settings.keys():
            del self._by_vocabulary[vocabulary]
        for vocabulary in settings.keys() - self._by_vocabulary.keys():
            try:
                self._load(vocabulary, ModelSpec.model_validate_json(settings[vocabulary]))
            except Exception:
                traceback.print_exc()  # other models' grammars are still checked
        forget_tokenizers()

    def _load(self, vocabulary: str, model: ModelSpec) -> None:
        self._by_vocabulary[vocabulary] = self._compiler_for(tokenizer_of(model))
        for schema in _WARM_UP_SCHEMAS:
            self.compile(vocabulary, "json_schema", schema)


def main() -> None:
    gc.disable()  # it would slow the imports, and copy every page in a fork
    os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"  # the sandbox has the only timer
    hide_torch_from_transformers()

    compilers = _Compilers()
    serve(compilers.compile, set_up=compilers.keep_only)


if __name__ == "__main__":
    main()
