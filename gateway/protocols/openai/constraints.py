"""OpenAI's `response_format` and vLLM's `structured_outputs`, as one constraint."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from gateway.conversation import Constraint
from gateway.errors import invalid, unsupported
from gateway.protocols.common.fields import ANY_OBJECT, schema_constraint
from gateway.protocols.common.json_limits import check_shape
from gateway.protocols.common.wire import WireModel


class JsonSchemaFormat(WireModel):
    body: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @property
    def is_strict(self) -> bool:
        return bool(self.json_schema and self.json_schema.strict)


def _parsed(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    check_shape(schema.encode(), "The schema")
    return orjson.loads(schema)


class StructuredOutputs(WireModel, extra="allow"):
    json_schema: Annotated[dict[str, Any], BeforeValidator(_parsed)] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = Field(None, min_length=1)
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = Field(None, min_length=1)


def _from_response_format(given: ResponseFormat) -> list[Constraint]:
    if given.type != "json_schema":
        return [ANY_OBJECT] if given.type == "json_object" else []
    if given.json_schema is None:
        raise invalid("response_format.json_schema", "it is required")
    return [schema_constraint(given.json_schema.body)]


def _from_structured_outputs(given: StructuredOutputs) -> list[Constraint]:
    for name, value in (given.model_extra or {}).items():
        if value:
            raise unsupported(f"structured_outputs.{name}")
    constraints = [
        given.json_schema is not None and schema_constraint(given.json_schema),
        given.json_object and ANY_OBJECT,
        given.regex and Constraint("regex", given.regex),
        given.choice and Constraint("choice", orjson.dumps(given.choice).decode()),
        given.grammar and Constraint("grammar", given.grammar),
    ]
    return [each for each in constraints if isinstance(each, Constraint)]


def read_constraint(response_format: ResponseFormat | None, outputs: StructuredOutputs | None) -> Constraint | None:
    constraints = _from_response_format(response_format) if response_format else []
    constraints += _from_structured_outputs(outputs) if outputs else []
    if len(constraints) > 1:
        raise invalid(
            "structured_outputs", "a request can have only one output constraint, including 'response_format'"
        )
    return constraints[0] if constraints else None
