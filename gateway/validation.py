"""Pydantic's complaints, as one path and one problem."""

from pydantic import ValidationError

_PLAIN = {
    "missing": "it is required",
    "extra_forbidden": "there is no such setting",
    "model_type": "it should be an object",
    "dict_type": "it should be an object",
    "list_type": "it should be a list",
}


def first_problem(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    problems = error.errors(include_url=False, include_input=False)
    # A misspelt key is also a missing one, and the misspelling is the better clue.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    text = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
    return problem["loc"], _PLAIN.get(problem["type"], text[:1].lower() + text[1:])


def dotted(path: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
