"""The program that compiles grammars in a sandbox."""

import gc
import os
import traceback
from typing import Any

from deployments.grammar.sandbox import serve
from deployments.util.imports import hide_torch_from_transformers
from gateway.config.models import ModelSpec
from gateway.conversation import Constraint, Grammar
from gateway.errors import UnusableSchema
from gateway.tokenizer import forget_tokenizers, tokenizer_of


def main() -> None:
    gc.disable()  # it would slow the imports, and copy every page in a fork
    os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"  # the sandbox has the only timer
    hide_torch_from_transformers()
    from gateway.formats.backends import grammar_for
    from gateway.formats.vllm_grammars import compiler_for

    compilers: dict[str, Any] = {}

    def compiled(vocabulary: str, kind: Any, value: str) -> Grammar | str:
        """Or why it cannot be used."""
        if vocabulary not in compilers:
            return "the model's tokenizer did not load in the process that checks grammars"
        try:
            return grammar_for(Constraint(kind, value), compilers[vocabulary])
        except UnusableSchema as error:
            return str(error)
        except Exception as error:
            return f"building its grammar raised {type(error).__name__}"

    def load(settings: dict[str, str]) -> None:
        """`settings` has a model, in JSON, for each vocabulary that is in use."""
        for vocabulary in compilers.keys() - settings.keys():
            del compilers[vocabulary]
        for vocabulary in settings.keys() - compilers.keys():
            try:
                compilers[vocabulary] = compiler_for(tokenizer_of(ModelSpec.model_validate_json(settings[vocabulary])))
                for schema in (
                    '{"type":"array","items":{"$ref":"#"}}',
                    '{"pattern":"a"}',
                ):  # loads all that a call needs
                    compiled(vocabulary, "json_schema", schema)
            except Exception:
                traceback.print_exc()  # other models' grammars are still checked
        forget_tokenizers()

    serve(compiled, load)


if __name__ == "__main__":
    main()
