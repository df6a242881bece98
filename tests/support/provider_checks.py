"""What each provider refuses, in its own words. It is written from their SDKs and users' reports, and not from
raygate's table of rules. Each check yields the problems that it finds."""

import json
import re

from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from google.genai import types as gemini
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

THOUGHT = "I need a tool."
_UNSIGNED = "skip_thought_signature_validator"
_CHAT_FIELDS = {*CompletionCreateParamsStreaming.__annotations__}
_COMMON = {"model", "messages", "stream", "stop", "n", "temperature", "top_p", "max_tokens", "response_format"}
_COMMON |= {"tools", "tool_choice", "parallel_tool_calls", "presence_penalty", "frequency_penalty", "reasoning_effort"}
_MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id"}


def signature_of(provider):
    """Whole groups of base64, as Google's SDK needs."""
    return f"signedby{provider}".ljust(24, "0")


def details_of(provider):
    return [{"type": "reasoning.text", "text": THOUGHT, "signature": signature_of(provider), "index": 0}]


def _unknown(fields, known, words="Unknown parameter: '{}'."):
    return (words.format(name) for name in fields.keys() - known)


def _calling(body):
    return [each for each in body["messages"] if each.get("tool_calls")]


def _strict_messages(body, *extra):
    for place, message in enumerate(body["messages"]):
        yield from _unknown(message, {*_MESSAGE_FIELDS, *extra}, f"'messages.{place}': property '{{}}' is unsupported")
        for call in message.get("tool_calls") or ():
            yield from _unknown(call, {"id", "type", "function"}, f"'messages.{place}': property '{{}}' is unsupported")


def _tools(tools, schema):
    for tool in tools:
        if not re.fullmatch(r"[\w-]{1,64}", tool["name"]):
            yield "A tool's name does not match the pattern."
        if tool[schema].keys() & {"anyOf", "oneOf", "allOf"} or tool[schema].get("type") != "object":
            yield "A tool's schema does not support oneOf, allOf, or anyOf at the top level."


def _openai_sampling(model, body, effort):
    reasons = not model.startswith("gpt-4")
    if effort and not reasons:
        yield "Unsupported parameter: 'reasoning.effort' is not supported with this model."
    for name in ("temperature", "top_p"):
        if reasons and effort != "none" and body.get(name, 1) != 1:
            yield f"Unsupported value: '{name}' does not support {body[name]} with this model. Only the default is."


def openai_chat(provider, model, body):
    yield from _unknown(body, _CHAT_FIELDS - {"max_tokens"})
    yield from _openai_sampling(model, body, body.get("reasoning_effort"))
    yield from _strict_messages(body, "refusal", "annotations")
    yield from _tools([each["function"] for each in body.get("tools", ())], "parameters")
    if model == "gpt-5.4" and body.get("tools") and "reasoning_effort" in body:
        yield "Function tools with reasoning_effort are not supported for gpt-5.4 in /v1/chat/completions."
    if model == "gpt-4o" and body.get("max_completion_tokens", 0) > 16384:
        yield "max_tokens is too large. This model supports at most 16384 completion tokens."
    if any(len(call["id"]) > 40 for each in _calling(body) for call in each["tool_calls"]):
        yield "Invalid 'messages[1].tool_calls[0].id': string too long. Expected a string with maximum length 40."


def openai_responses(provider, model, body):
    yield from _unknown(body, {*ResponseCreateParamsStreaming.__annotations__, "client_metadata"})
    yield from _openai_sampling(model, body, (body.get("reasoning") or {}).get("effort"))
    yield from _tools([each for each in body.get("tools", ()) if each["type"] == "function"], "parameters")
    if (body.get("max_output_tokens") or 16) < 16:
        yield "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
    for item in body["input"]:
        if item.get("type") == "reasoning" and item.get("content"):
            yield "Invalid 'input[1].content': array too long. Expected an array with maximum length 0."
        if item.get("type") == "reasoning" and item.get("encrypted_content") != signature_of(provider):
            yield "The encrypted content could not be verified."


def _open_objects(schema):
    if isinstance(schema, dict):
        yield schema.get("type") == "object" and schema.get("additionalProperties") is not False
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _open_objects(inner)


def claude(provider, model, body):
    yield from _unknown(body, {*MessageCreateParamsStreaming.__annotations__, "temperature", "top_p", "top_k"})
    yield from _tools([each for each in body.get("tools", ()) if "input_schema" in each], "input_schema")
    thinking, is_new = body.get("thinking", {}), "-4-" not in model
    thinks, blocks = thinking.get("type") in ("enabled", "adaptive"), _blocks(body)
    problems = {
        "`temperature` is deprecated for this model.": is_new and body.keys() & {"temperature", "top_p", "top_k"},
        "`temperature` and `top_p` cannot both be specified.": {"temperature", "top_p"} <= body.keys(),
        "`temperature` may only be set to 1 when thinking is enabled.": thinks and body.get("temperature", 1) != 1,
        "`top_k` must be unset when thinking is enabled.": thinks and "top_k" in body,
        "This thinking type is not supported.": thinking.get("type") == ("enabled" if is_new else "adaptive"),
        "This model does not support the effort parameter.": not is_new and "effort" in body.get("output_config", {}),
        "`max_tokens` must be greater than the budget.": thinking.get("budget_tokens", 0) >= body["max_tokens"],
        "max_tokens is over the maximum for this model.": body["max_tokens"] > (128000 if is_new else 64000),
        "Thinking may not be enabled when tool_choice forces tool use.": thinks
        and body.get("tool_choice", {}).get("type") in ("any", "tool"),
        "`clear_thinking` requires thinking.": not thinks and "clear_thinking" in str(body.get("context_management")),
        'Unexpected role "system".': not is_new and any(each["role"] == "system" for each in body["messages"]),
        "messages.1.content.0: Invalid `signature` in `thinking` block": any(
            each["signature"] != signature_of(provider) for each in blocks if each["type"] == "thinking"
        ),
        "A final `assistant` message must start with a thinking block.": thinking.get("type") == "enabled"
        and {"tool_use", "thinking"} & {each["type"] for each in blocks} == {"tool_use"},
        "tool_use.id: String should match pattern": any(
            not re.fullmatch(r"[\w-]+", each.get("id", "a")) for each in blocks
        ),
        "For 'object' type, 'additionalProperties' must be explicitly set to false": any(
            _open_objects(body.get("output_config", {}).get("format"))
        ),
        "A maximum of 4 blocks with cache_control may be provided.": json.dumps(body).count('"cache_control":') > 4,
    }
    yield from filter(problems.get, problems)


def _blocks(body):
    return [block for each in body["messages"] if isinstance(each["content"], list) for block in each["content"]]


def google(provider, model, body):
    yield from _unknown(body, {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig"})
    config = gemini.GenerationConfig.model_validate(body.get("generationConfig", {}))
    thinking = config.thinking_config or gemini.ThinkingConfig()
    if "2.5" in model and thinking.thinking_level:
        yield "Thinking level is not supported for this model."
    if "pro" in model and thinking.thinking_budget == 0:
        yield "Budget 0 is invalid. This model only works in thinking mode."
    for content in body["contents"]:
        parts = gemini.Content.model_validate_json(json.dumps(content)).parts
        calls, results = (
            [each for each in parts if getattr(each, name)] for name in ("function_call", "function_response")
        )
        if results and len(results) < len(parts):
            yield "Please ensure that function response turn comes immediately after a function call turn."
        signatures = [each.get("thoughtSignature") for each in content["parts"] if "functionCall" in each]
        if calls and signatures[0] not in (signature_of(provider), _UNSIGNED):
            yield "Corrupted thought signature."
        if provider == "vertex" and any((each.function_call or each.function_response).id for each in calls + results):
            yield "Invalid JSON payload received. Unknown name \"id\" at 'contents[1].parts[0]'."


def google_chat(provider, model, body):
    yield from _unknown(body, _COMMON | {"stream_options"}, 'Invalid JSON payload received. Unknown name "{}".')
    for message in _calling(body):
        signature = message["tool_calls"][0].get("extra_content", {}).get("google", {}).get("thought_signature")
        if signature not in (signature_of(provider), _UNSIGNED):
            yield "Function call is missing a thought_signature in functionCall parts."


def groq(provider, model, body):
    yield from _unknown(body, _COMMON | {"stream_options", "seed", "user"}, "property '{}' is unsupported")
    yield from _strict_messages(body, "reasoning")
    if body.get("reasoning_effort", "low") not in ("low", "medium", "high"):
        yield "`reasoning_effort` must be one of `low`, `medium`, or `high`"


def mistral(provider, model, body):
    yield from _unknown(
        body, _COMMON | {"random_seed", "top_k", "prompt_cache_key"}, "Extra inputs are not permitted: {}"
    )
    yield from _strict_messages(body)
    roles = " ".join(each["role"] for each in body["messages"])
    if found := re.search(r"tool (user|system)|developer", roles):
        yield f"Unexpected role in '{found[0]}'"
    ids = [call["id"] for each in _calling(body) for call in each["tool_calls"]]
    if ids != [each["tool_call_id"] for each in body["messages"] if each["role"] == "tool"]:
        yield "Not the same number of function calls and responses"
    if not all(re.fullmatch(r"[A-Za-z0-9]{9}", each) for each in ids):
        yield "Tool call id must be a-z, A-Z, 0-9, with a length of 9."


def deepseek(provider, model, body):
    thinks = body.get("thinking") != {"type": "disabled"}
    if thinks and any("reasoning_content" not in each for each in _calling(body)):
        yield "Missing `reasoning_content` field in the assistant message at message index 1."
    if thinks and body.get("tool_choice", "auto") not in ("auto", "none"):
        yield "Thinking mode does not support this tool_choice"
    if any(each["role"] == "developer" for each in body["messages"]):
        yield "unknown variant `developer`"


def openrouter(provider, model, body):
    if any(each.get("reasoning_details", details_of(provider)) != details_of(provider) for each in body["messages"]):
        yield "Provider returned error"


def xai(provider, model, body):
    yield from (f"Argument not supported on this model: {name}" for name in body.keys() & {"presence_penalty", "top_k"})


def qwen_template(provider, model, body):
    turns = [{"role": "system"}] * bool(body.get("system") or body.get("instructions"))
    turns += body.get("messages") or body["input"]
    if any(each.get("role") in ("system", "developer") for each in turns[1:]) or turns[0].get("role") == "developer":
        yield "System message must be at the beginning."
