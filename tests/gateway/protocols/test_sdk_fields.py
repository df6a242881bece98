"""Each request field and part type of the three SDKs is obeyed, refused, named as dropped, or has no effect."""

import re

import pytest

from tests.support.sdk_fields import APIS, DROPPED, REFUSED, SILENT, TABLE, findings, table_of

# All that reading may pass over in silence, by the reason why no reply of a local model could depend on it.
# A pattern matches the end of a field's path.
NO_EFFECT = {
    "It is about billing, logs or speed.": [
        r"^(user|safety_identifier|store|labels|metadata(\.user_id)?|service_?[tT]ier=.*|speed=.*)",
        r"^(billing_policy|fallback_credit_token|prediction|background_options)\b.*",
        r"stream_options\.include_obfuscation",
        r"\.eager_input_streaming",
    ],
    "It steers a provider's cache, and an engine caches every prompt.": [
        r"^prompt_cache_(key|retention=.*|options\.(mode=.*|ttl=.*))",
        r"prompt_cache_breakpoint(\.ttl=.*)?",
        r"cache_control\(ephemeral\)(\.ttl=.*)?",
    ],
    "This value asks for what happens anyway.": [
        r"^(function_call=auto|tool_choice(=auto|\(auto\))|modalities\[\]=text|truncation=disabled)",
        r"^(encoding_format=float|resumption\(disabled\)|reasoning\.(context=auto|mode=standard))",
        r"^include\[\]=(message\.input_image\.image_url|reasoning\.encrypted_content)",
        r"format\(text\)|configuration_update\)(\.text)?",
        r"\.(allowed_callers\[\]=direct|caller\(direct\)|detail=auto|phase=final_answer|clear_at=never)",
        r"\.(display=summarized|oversized_image=downsize|keep(=all|\(all\))|type=(message|custom))",
        r"\.(responseModalities\[\]=TEXT|mode=(MODE_UNSPECIFIED|AUTO)|behavior=(UNSPECIFIED|BLOCKING))",
        r"\.thinkingLevel=THINKING_LEVEL_UNSPECIFIED",
        r"^tool_choice\(tool\)\.disable_parallel_tool_use",  # a named tool is called once
        r"\.definition\(\w+\)\.defer_loading",  # adding a tool loads it
    ],
    "It is a label, or a record of how an earlier turn came about.": [
        r"^(input|messages|contents|systemInstruction)\b.*\.(id|signature|thoughtSignature|partMetadata)",
        r"^input\[\]\(\w+\)\.(status=(in_progress|completed|incomplete)|execution=\w+)",
        r"\(program(_output)?\)\.(call_id|fingerprint)",
        r"_tool_result\)\.tool_use_id|\(tool_result\)\.status=completed",
        r"\.caller\((program|code_execution_\d+)\)(\.\w+)?",
        r"\(output_text\)\.logprobs\[\].*",
        r"\(fallback\)(\..*)?",
        r"json_schema\)?\.name",
        r"\.displayName|^systemInstruction\.role",
    ],
    "Another field says the same.": [
        r"\(compaction\)\.encrypted_content",  # its `content`
        r"\(base64\)\.media_type=.*|inlineData\.mimeType",  # an image's bytes
        r"\.tool\(mcp_tool_reference\)|\.reference\(custom\)",  # a tool's name
        r"\(function_call_output\)\.namespace",  # its call
    ],
    "It is about tools that are never offered, or that are offered already.": [
        r"^max_tool_calls",
        r"\.tools\.remove\[\]\((namespace|mcp|code_interpreter)\).*",
        r"\.tools\.add\[\](\.reference\(\w+\))?|\.tool_changes\[\]\(tool_addition\)",
    ],
    "Only the last item can ask for a compaction.": [r"^input\[\]\(compaction_trigger\)"],
}
PATTERNS = [pattern for patterns in NO_EFFECT.values() for pattern in patterns]


def paths(api, outcome):
    return [f"{found.holder}.{found.field}".lstrip(".") for found in findings(api) if found.outcome == outcome]


def matches(pattern, path):
    return re.search(f"(?:{pattern})$", path)


@pytest.mark.parametrize("api", APIS)
def test_each_field_has_its_known_outcome(api):
    """A field that an SDK has gained fails this until someone has decided what should become of it."""
    known = [line for line in TABLE.read_text().splitlines() if line.startswith(f"{api} ")]
    assert table_of(api) == known


@pytest.mark.parametrize("api", APIS)
def test_only_what_has_no_effect_is_passed_over_in_silence(api):
    unlisted = [path for path in paths(api, SILENT) if not any(matches(pattern, path) for pattern in PATTERNS)]
    assert unlisted == []


def test_the_list_of_what_has_no_effect_has_nothing_spare():
    silent = [path for api in APIS for path in paths(api, SILENT)]
    assert [pattern for pattern in PATTERNS if not any(matches(pattern, path) for path in silent)] == []


@pytest.mark.parametrize("api", APIS)
def test_a_refusal_names_the_field_or_what_holds_it(api):
    def steps(path):
        return re.sub(r"\[\d*\]|\([^)]*\)|=.*", "", path).lstrip(".").split(".")

    for found in findings(api):
        if found.outcome == REFUSED and "(tool_addition)" not in found.holder:  # an added tool counts as one of `tools`
            named = steps(found.error.param)
            assert steps(f"{found.holder}.{found.field}")[: len(named)] == named, found


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic-beta", "gemini"])
def test_no_part_of_an_earlier_turn_ends_a_conversation(api):
    """Only the definitions of tools, and references to the store, can be refused there."""
    history = re.compile(r"(messages|input|contents)\[")
    refused = [path for path in paths(api, REFUSED) if history.match(path)]
    assert [path for path in refused if not re.search(r"\.tools\b|tool_definition|item_reference", path)] == []
    assert any(map(history.match, paths(api, DROPPED)))
