"""A `format` holds in the styles of arguments that write a string in their own way."""

import re

import jsonschema_rs
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from pydantic import HttpUrl, create_model

from gateway.formats.backends import accepts, grammar_for
from gateway.formats.tags import as_constraint, json_value
from gateway.schemas.string_formats import FORMAT_REGEXES

EVERYDAY = {
    "date": ["2024-02-29", "2000-02-29", "1999-12-31"],
    "time": ["23:59:59Z", "08:30:00.25+05:30"],
    "date-time": ["2026-04-30T12:00:00-07:00"],
    "duration": ["P3D", "PT1H30M", "P1Y2M3DT4H5M6S", "P2W"],
    "email": ["ada.l+x@mail.example.co.uk", "o'brien@a.ie", "customerservicedepartment@a.com", "a.b.c.d@a.com"],
    "hostname": ["a", "gpu-1.eu-west.example.com", "xn--bcher-kva.de", "a.b.c.d.e.f.g", "a" * 63],
    "ipv4": ["10.0.0.255"],
    "ipv6": ["::1", "2001:db8::8a2e:370:7334", "1:2:3:4:5:6:7:8"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uri": [
        "https://example.com:8443/a%20b/?q=1&r=2#top",
        "mailto:ada@example.com",
        "file:///etc/hosts",
        "postgres://ada:pw@db/app",
        "http://[::1]:80/",
        "https://example.com/Moore's_law",
    ],
}
STYLES = {
    "gemma": '{a:<|"|>%s<|"|>}',
    "python": 'a="%s"',
    "qwen_xml": "<parameter=a>\n%s\n</parameter>",
    "glm_xml": "<arg_key>a</arg_key><arg_value>%s</arg_value>",
}


@pytest.mark.parametrize("name", FORMAT_REGEXES)
def test_a_regex_matches_everyday_values_and_only_valid_ones(name):
    assert [value for value in EVERYDAY[name] if not re.fullmatch(FORMAT_REGEXES[name], value)] == []
    validator = jsonschema_rs.validator_for({"format": name}, validate_formats=True)

    @settings(max_examples=60, suppress_health_check=[HealthCheck.filter_too_much])
    @given(st.from_regex(FORMAT_REGEXES[name], fullmatch=True))
    def is_valid(value):
        if name in ("email", "hostname"):
            assume(len(value.partition("@")[0]) <= 64 and len(value) <= 253 and "--" not in value)
        assert validator.is_valid(value)

    is_valid()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", FORMAT_REGEXES)
def test_a_strict_argument_keeps_its_format(style, name):
    schema = {"type": "object", "properties": {"a": {"type": "string", "format": name}}, "required": ["a"]}
    grammar = grammar_for(as_constraint(json_value(schema | {"additionalProperties": False}, style)))
    assert [value for value in EVERYDAY[name] if not accepts(grammar, STYLES[style] % value)] == []
    assert not accepts(grammar, STYLES[style] % "next week")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "string",
    [
        {"format": "uuid", "pattern": "^[0-9a-f-]{36}$"},
        {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[A-Za-z0-9_+.-]+@[a-z.]+$"},
        {"format": "email", "maxLength": 100},
        {"format": "date", "minLength": 10},
    ],
)
def test_a_format_may_come_with_a_pattern_or_a_length(style, string):
    schema = {"type": "object", "properties": {"a": {"type": "string"} | string}, "required": ["a"]}
    grammar = grammar_for(as_constraint(json_value(schema | {"additionalProperties": False}, style)))
    assert accepts(grammar, STYLES[style] % EVERYDAY[string["format"]][0])
    assert not accepts(grammar, STYLES[style] % "next week")


@pytest.mark.parametrize("style", STYLES)
def test_pydantics_url_can_be_a_strict_argument(style):
    schema = create_model("Arguments", a=HttpUrl).model_json_schema() | {"additionalProperties": False}
    grammar = grammar_for(as_constraint(json_value(schema, style)))
    assert [accepts(grammar, STYLES[style] % value) for value in ("https://example.com/a", "home")] == [True, False]


@pytest.mark.parametrize("style", STYLES)
def test_a_loose_pattern_does_not_switch_a_format_off(style):
    string = {"type": "string", "format": "date", "pattern": "^[0-9-]+$"}
    schema = {"type": "object", "properties": {"a": string}, "required": ["a"], "additionalProperties": False}
    grammar = grammar_for(as_constraint(json_value(schema, style)))
    assert accepts(grammar, STYLES[style] % "2024-02-29")
    assert not accepts(grammar, STYLES[style] % "2024-99-99")
