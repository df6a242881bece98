"""Counts the schemas that are served, refused and unsound: python -m benchmarks.schemas FILE...

Each file is in the format of the JSON Schema Test Suite. With none, it counts Pydantic's schemas.
"""

import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from gateway.schemas.validation import violation
from tests.support.pydantic_schemas import PYDANTIC
from tests.support.schemas import judge


def _cases(files):
    for file in map(Path, files):
        for group in json.loads(file.read_text()):
            values = [[each["data"] for each in group["tests"] if each["valid"] is wanted] for wanted in (True, False)]
            yield f"{file.stem}, {group['description']}", group["schema"], *values
    for name, (schema, valid) in () if files else PYDANTIC.items():
        yield name, schema, valid, []


def _is_valid(schema, value):
    """Python's jsonschema would read patterns and decimal fractions in Python's way."""
    return not violation(json.dumps(value), json.dumps(schema))


def main(files):
    counts, refusals = Counter(unsound=0), Counter()
    for name, schema, valid, invalid in _cases(files):
        verdict = judge(schema, valid, invalid, is_valid=partial(_is_valid, schema))
        if verdict.refusal:
            refusals[verdict.refusal] += 1
            counts["refused"] += 1
            continue
        counts.update({"served": 1, f"served by {verdict.backend}": 1, "unsound": int(bool(verdict.wrongly_allowed))})
        counts.update({"valid values": len(valid), "valid values that cannot be written": len(verdict.not_writable)})
        for kind, values in [("UNSOUND", verdict.wrongly_allowed), ("cannot write", verdict.not_writable)]:
            if values:
                print(f"{kind}: {name}: {json.dumps(values)[:150]}")
    print(*(f"{count:5} {name}" for name, count in [*refusals.most_common(), *sorted(counts.items())]), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
