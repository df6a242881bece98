"""The families that have no template, or whose files need care, with nothing set but their source."""

import json
from pathlib import Path

import pytest
from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS

from gateway import GatewayError, Preprocessor
from gateway.conformance import TOOLS, AssistantTurn, messages_of
from gateway.tokenizer import MISNAMED_TOKENIZERS, as_tokenizer
from tests.gateway.families.test_faults import OSLO, prepare, reply
from tests.support.families import function
from tests.support.replies import user
from tests.support.vocabularies import write_model, write_tiktoken

FORECAST = ("f", {"city": "Oslo", "days": [1, 2]})
HISTORY = [*user("Go"), *messages_of(AssistantTurn("Hm", "Wait.", (FORECAST,)), "Cold.")]
K3_CALL = (
    '<|open|>tools<|sep|><|open|>call tool="get_forecast" index="1"<|sep|><|open|>argument key="city" type="string"'
    "<|sep|>Oslo<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>"
)
K3_TEXT_END = "<|close|>response<|sep|>"
K3_END = "<|close|>message<|sep|>"


def test_a_qwen4_prompt(model):
    assert prepare(model("qwen4_moe"), HISTORY, reasoning_effort="max").text == (
        "<|im_start|>system\nReasoning effort is set to xhigh.<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n"
        "<|im_start|>assistant\n<think>Hm</think>Wait.<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call><|im_end|>\n"
        "<|im_start|>tool\nCold.\n<|im_end|>\n<|im_start|>assistant\n<think>"
    )


def test_a_kimi_k3_prompt(model):
    assert prepare(model("kimi_k31"), HISTORY, reasoning_effort="none").text == (
        '<|open|>message role="user"<|sep|>Go<|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>Wait.<|close|>response<|sep|>'
        '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|>'
        '<|open|>argument key="days" type="array"<|sep|>[1,2]<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
        '<|open|>message role="tool" tool="f" index="1"<|sep|>Cold.<|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    )


def test_a_piece_does_not_merge_with_the_next(model):
    preprocessor = model("qwen4_moe")
    apart = [token_id for piece in ("user\n", "\n\nGo") for token_id in preprocessor.tokenizer.encode(piece)]
    assert apart != preprocessor.tokenizer.encode("user\n\n\nGo")
    assert str(apart)[1:-1] in str(prepare(preprocessor, user("\n\nGo")).token_ids)


@pytest.mark.parametrize(
    ("name", "effort", "sign"),
    [
        ("qwen4_moe", None, "set to high."),
        ("qwen4_moe", "none", "set to off."),
        ("qwen4_moe", "minimal", "set to low."),
        ("kimi_k3", None, "thinking_effort=max"),
        ("kimi_k3", "medium", "thinking_effort=low"),
        ("kimi_k31", "medium", "thinking_effort=medium"),
        ("mistral-large-4", "none", '"low"'),
        ("mistral-large-4", "medium", '"medium"'),
        ("mistral-large-4", "max", '"high"'),
    ],
)
def test_an_effort_becomes_one_that_the_model_has(model, name, effort, sign):
    assert sign in prepare(model(name), reasoning_effort=effort).text


def test_mistral_large_4_reasons_and_calls(model):
    said = '[THINK]Hm[/THINK][TOOL_CALLS]get_forecast[ARGS]{"city": "Oslo"}'
    assert model("mistral-large-4")._model.warnings == []
    assert reply(model("mistral-large-4"), said, tools=TOOLS) == ("Hm", "", [OSLO])


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_kimi_k3_shows_no_marker_wherever_it_is_cut(model, tools):
    preprocessor = model("kimi_k31")
    said = f"Two and two.<|close|>think<|sep|><|open|>response<|sep|>It is 4.{K3_TEXT_END}{K3_END}"
    assert reply(preprocessor, said, tools=tools) == ("Two and two.", "It is 4.", [])
    token_ids = preprocessor.tokenizer.encode(said)
    for length in range(1, len(token_ids)):
        thought, text, _ = reply(preprocessor, token_ids[:length], "length", tools=tools)
        assert "Two and two.".startswith(thought)
        assert "It is 4.".startswith(text)


def test_kimi_k3_without_a_thought(model):
    preprocessor = model("kimi_k31")
    assert reply(preprocessor, f"4{K3_TEXT_END}{K3_END}", reasoning_effort="none") == ("", "4", [])
    said = f"Wait.{K3_TEXT_END}{K3_CALL}{K3_END}"
    assert reply(preprocessor, said, tools=TOOLS, reasoning_effort="none") == ("", "Wait.", [OSLO])
    assert reply(preprocessor, K3_CALL, tools=TOOLS, tool_choice="required", reasoning_effort="none")[2] == [OSLO]


def test_kimi_k3_keeps_a_string_that_looks_like_a_number(model):
    said = K3_TEXT_END + K3_CALL.replace("Oslo", "7")
    tools = [function("get_forecast", {"type": "object"})]
    assert reply(model("kimi_k31"), said, tools=tools, reasoning_effort="none")[2] == [("get_forecast", {"city": "7"})]


@pytest.mark.parametrize(("name", "end"), [("qwen4_moe", ""), ("kimi_k31", K3_TEXT_END + K3_END)])
def test_a_prefilled_answer_is_continued(model, name, end):
    asked = {"messages": [*user("Go"), {"role": "assistant", "content": "It is"}], "continue_final_message": True}
    assert prepare(model(name), **asked).text.endswith("It is")
    assert reply(model(name), f" cold{end}", **asked) == ("", " cold", [])


def test_qwen4_has_a_place_for_an_image_and_kimi_k3_refuses_one(model):
    assert model("qwen4_moe")._model.prompts.template.shows_images
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with pytest.raises(GatewayError):
        prepare(model("kimi_k31"), user(content))


def test_a_tiktoken_vocabulary_is_found_under_the_name_in_the_models_code(tmp_path):
    markers = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
    _, ids = write_tiktoken(tmp_path, "", markers)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "tiktoken.model").rename(tmp_path / "qwen.tiktoken")
    with (tmp_path / "tokenization.py").open("a") as code:
        code.write('\nFILES = {"vocab_file": "qwen.tiktoken"}\n')
    (tmp_path / "config.json").write_text('{"model_type": "qwen4_moe"}')

    preprocessor = Preprocessor.for_model(str(tmp_path))
    assert preprocessor.tool_parser == "qwen3_coder"
    assert prepare(preprocessor).token_ids[-1] == ids["<think>"]


def test_step_5_is_tokenized_by_its_file_and_not_by_the_class_that_it_names(tmp_path, smol):
    folder = Path(write_model(tmp_path, "step5", None, model_type="step5"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast"}))
    assert as_tokenizer(folder).encode("Two and two.") == smol.encode("Two and two.")


def test_every_class_that_vllm_sets_aside_is_set_aside_here():
    from vllm.tokenizers.registry import _MODEL_TYPES_WITH_INCORRECT_TOKENIZER_CLASS as theirs

    assert theirs <= {*MISNAMED_TOKENIZERS, *MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS}
