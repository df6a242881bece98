"""The program that compiles grammars in a sandbox. Each line of RAYGATE_MODELS is a model's settings, in JSON."""

import gc
import os
from typing import Any

from deployments.grammar.sandbox import serve
from gateway.config.models import ModelSpec
from gateway.conversation import Constraint
from gateway.tokenizer import tokenizer_of


def main() -> None:
    gc.disable()  # it would slow the imports, and copy every page in a fork
    os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"  # the sandbox has the only timer
    from gateway.formats.vllm_grammars import compile_problem, compiler_for

    models = map(ModelSpec.model_validate_json, os.environ["RAYGATE_MODELS"].split("\n"))
    compilers = {model.name: compiler_for(tokenizer_of(model)) for model in models}

    def problem(model: str, kind: Any, value: str) -> str | None:
        return compile_problem(Constraint(kind, value), compilers[model])

    problem(next(iter(compilers)), "json_schema", '{"$ref":"#"}')  # loads all that a call needs
    serve(problem)


if __name__ == "__main__":
    main()
