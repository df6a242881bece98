"""This module puts constraints in vLLM's terms."""

from typing import Any

import orjson
from vllm.sampling_params import StructuredOutputsParams

from gateway.conversation import Constraint


def structured_outputs(constraint: Constraint) -> Any:
    match constraint.kind:
        case "json_schema":
            return StructuredOutputsParams(json=constraint.value)
        case "choice":
            return StructuredOutputsParams(choice=orjson.loads(constraint.value))
        case kind:
            return StructuredOutputsParams(**{kind: constraint.value})
