"""Cases of the Berkeley Function Calling Leaderboard, scored by its own checker. Both come from `bfcl-eval`."""

import json
import random
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

INSTALLED = Path(sys.prefix, "bfcl")  # by `make accuracy`
CATEGORIES = ["simple_python", "multiple", "parallel", "parallel_multiple", "live_simple"]
# The leaderboard's schemas use Python's names for types.
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


@dataclass(frozen=True)
class Case:
    id: str
    category: str
    messages: list
    functions: list
    answers: list

    @property
    def tools(self):
        """Its functions as an ordinary client sends them: not strict, and with names that OpenAI allows."""
        tools = []
        for function in self.functions:
            name = function["name"].replace(".", "_")
            parameters = _with_json_types(function["parameters"])
            tools.append({"type": "function", "function": function | {"name": name, "parameters": parameters}})
        return tools


def sample(count, seed):
    """Returns `count` cases, in equal shares from each category."""
    rng = random.Random(seed)
    cases = []
    for category in CATEGORIES:
        answers = {row["id"]: row["ground_truth"] for row in _rows(f"possible_answer/BFCL_v4_{category}.json")}
        for row in rng.sample(_rows(f"BFCL_v4_{category}.json"), count // len(CATEGORIES)):
            cases.append(Case(row["id"], category, row["question"][0], row["function"], answers[row["id"]]))
    return cases


def is_right(case, calls):
    """`calls` are pairs of a name and an object of arguments."""
    if str(INSTALLED) not in sys.path:
        sys.path.append(str(INSTALLED))
        # The real table imports every provider's SDK. The checker only asks it whether dots in names were replaced.
        table = defaultdict(lambda: SimpleNamespace(underscore_to_dot=True))
        sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=table)
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    made = [{name: arguments} for name, arguments in calls]
    return ast_checker(case.functions, made, case.answers, Language.PYTHON, case.category, "model")["valid"]


def _rows(name):
    lines = (INSTALLED / "bfcl_eval/data" / name).read_text().splitlines()
    return [json.loads(line) for line in lines]


def _with_json_types(schema):
    changed = dict(schema)
    if "type" in schema:
        changed["type"] = _JSON_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        changed["items"] = _with_json_types(schema["items"])
    if "properties" in schema:
        changed["properties"] = {name: _with_json_types(member) for name, member in schema["properties"].items()}
    return changed
