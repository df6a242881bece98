"""This is OpenAI's row in the table of protocols."""

from dataclasses import replace
from functools import partial

from gateway.conversation import Json
from gateway.protocols.common.protocol import ListedModel, ModelList, Operation, Protocol
from gateway.protocols.common.reply_format import ReplyFormat
from gateway.protocols.openai import (
    audio,
    chat,
    completions,
    embeddings,
    errors,
    passthrough,
    rewrites,
    upstream_request,
)
from gateway.protocols.openai.repair import ChatRepair
from gateway.protocols.openai.repair_media import EmbeddingsRepair, ImagesRepair
from gateway.protocols.openai.upstream_reply import ChatReader
from gateway.protocols.upstream.format import RelayFormat, UpstreamApi, at_path

CHAT_REPLY = ReplyFormat(chat.ChatStream, chat.whole_body, errors.error_body, errors.failure_event)
# Servers of both of OpenAI's APIs have these routes too.
PLAIN_OPERATIONS: tuple[str, ...] = ("completions", "embeddings", "rerank", "images", "image_edits")
PLAIN_OPERATIONS += ("transcriptions", "translations", "speech", "moderations")

CHAT = Operation(
    name="chat",
    routes={"/v1/chat/completions": {}},
    reply=CHAT_REPLY,
    span_name="chat",
    task="generate",
    read=chat.read,
    input_param="messages",
    request_model=chat.ChatRequest,
    probe={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16},
    has_default_model=True,
    relay=RelayFormat(
        url=at_path("chat/completions"),
        repair=ChatRepair,
        write_request=upstream_request.write,
        reader=ChatReader,
        call_id_path="messages.*.tool_calls.*.id",
        reasoning_paths=("messages.*.reasoning_content", "messages.*.reasoning", "messages.*.reasoning_details"),
        rewrites=rewrites.REWRITES,
        reshape=rewrites.reshape,
        hides_usage=passthrough.hides_usage,
        pass_through=passthrough.chat_request,
        limit_output=passthrough.limit_chat,
        plan_reply=passthrough.plan_chat,
        ends_with_done=True,
    ),
)
COMPLETIONS = Operation(
    name="completions",
    routes={"/v1/completions": {}},
    reply=replace(CHAT_REPLY, stream_writer=completions.CompletionStream, whole_body=completions.whole_body),
    span_name="text_completion",
    task="generate",
    read=completions.read,
    input_param="prompt",
    request_model=completions.CompletionRequest,
    probe={"prompt": "Hi", "max_tokens": 1},
    has_default_model=True,
    relay=RelayFormat(
        at_path("completions"),
        ChatRepair,
        pass_through=passthrough.with_usage,
        hides_usage=passthrough.hides_usage,
        plan_reply=passthrough.plan_completions,
        default_output=16,
        ends_with_done=True,
    ),
)
_EMBEDDINGS = Operation(
    name="embeddings",
    routes={"/v1/embeddings": {}},
    probe={"input": "Hi"},
    reply=CHAT_REPLY,
    span_name="embeddings",
    task="embed",
    read_batch=embeddings.read,
    request_model=embeddings.EmbeddingsRequest,
    has_default_model=True,
    relay=RelayFormat(at_path("embeddings"), EmbeddingsRepair, can_stream=False),
)


def _images(name: str, path: str, takes_form: bool = False) -> Operation:
    relay = RelayFormat(at_path(path), ImagesRepair, names_events=True)
    return Operation(
        name,
        routes={f"/v1/{path}": {}},
        reply=CHAT_REPLY,
        span_name="generate_content",
        relay=relay,
        takes_form=takes_form,
        makes_images=True,
    )


def _audio(name: str) -> Operation:
    return Operation(
        name,
        routes={f"/v1/audio/{name}": {}},
        reply=CHAT_REPLY,
        span_name="generate_content",
        relay=RelayFormat(at_path(f"audio/{name}"), limit_output=lambda body, _: body),
        has_audio=True,
    )


def _dictation(name: str, translates: bool) -> Operation:
    read = partial(audio.read, translates=translates)
    return replace(_audio(name), task="transcribe", read_dictation=read, input_param="prompt", has_default_model=True)


_MODERATIONS = Operation(
    name="moderations",
    routes={"/v1/moderations": {}},
    reply=CHAT_REPLY,
    span_name="moderation",
    relay=RelayFormat(at_path("moderations"), limit_output=lambda body, _: body, can_stream=False),
)


def _model_body(model: ListedModel) -> Json:
    as_in_vllm = {"root": model.root or model.name, "parent": model.parent, "max_model_len": model.window}
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "raygate"} | as_in_vllm


MODEL_LIST = ModelList(_model_body, lambda models: {"object": "list", "data": models})
OPENAI = Protocol(
    operations=(
        CHAT,
        COMPLETIONS,
        _EMBEDDINGS,
        _images("images", "images/generations"),
        _images("image_edits", "images/edits", takes_form=True),
        _dictation("transcriptions", translates=False),
        _dictation("translations", translates=True),
        _audio("speech"),
        _MODERATIONS,
    ),
    upstream=UpstreamApi("openai-chat", CHAT.name, PLAIN_OPERATIONS),
    model_list=MODEL_LIST,
)
