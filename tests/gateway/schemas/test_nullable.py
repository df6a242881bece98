"""OpenAPI's `nullable: true` allows null, in the grammar and in the validation alike."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.conversation import Constraint, Tool
from gateway.formats.backends import grammar_for
from gateway.formats.grammars import pinned
from gateway.schemas.nullable import without_nullable
from gateway.schemas.validation import violation
from tests.gateway.schemas.test_schemas import SCHEMAS
from tests.support.schemas import Matcher

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
VALUES = st.recursive(
    st.sampled_from([None, 0, 1, 7, 1.5, "", "a", "1x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ({"type": "string", "maxLength": 2}, '"ab"', '"abc"'),
        ({"type": "string", "enum": ["a"]}, '"a"', '"b"'),
        ({"const": 1}, "1", "2"),
        (POINT, '{"x":1}', "{}"),
        ({"$ref": "#/$defs/Point"}, '{"x":1}', "{}"),
        ({"allOf": [{"$ref": "#/$defs/Point"}]}, '{"x":1}', "1"),
        ({"anyOf": [{"type": "integer"}, {"type": "boolean"}]}, "true", '"a"'),
    ],
)
@pytest.mark.parametrize("nullable", [True, False])
def test_a_nullable_field_takes_null_and_its_own_values(field, good, bad, nullable):
    properties = {"a": field | {"nullable": nullable}}
    schema = json.dumps({"type": "object", "properties": properties, "required": ["a"], "$defs": {"Point": POINT}})
    matcher = Matcher(grammar_for(Constraint("json_schema", schema)))
    for value, is_allowed in [(good, True), (bad, False), ("null", nullable)]:
        text = f'{{"a":{value}}}'
        assert matcher.accepts(text) == is_allowed, text
        assert (violation(text, schema) is None) == is_allowed, text


@given(SCHEMAS, VALUES)
def test_null_is_the_only_value_that_it_adds_to_any_schema(schema, value):
    is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
    converted = jsonschema.Draft202012Validator(without_nullable(schema | {"nullable": True}))
    assert converted.is_valid(value) == (is_valid or value is None)
    assert converted.is_valid(None)


def test_a_property_or_a_value_of_that_name_is_no_keyword():
    schema = {"type": "object", "properties": {"nullable": True}, "const": {"nullable": True}}
    assert without_nullable(schema) == schema


def test_the_arguments_of_a_call_are_never_null():
    tool = pinned(Tool("f", "", POINT | {"nullable": True}))
    assert violation("null", json.dumps(tool.parameters)) == "it breaks `type`"
