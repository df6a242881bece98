"""The request fields that Chat and Completions share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gateway.conversation import Conversation, Delivery, Dialogue, RawPrompts, Sampling
from gateway.errors import invalid, unsupported
from gateway.protocols.openai.constraints import ResponseFormat, StructuredOutputs, read_constraint
from gateway.protocols.wire import WireModel

MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20

ModelName = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0, lt=2**63)]

# Settings of OpenAI's and vLLM's that would change the answer, each with the values at which it does not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "thinking_token_budget": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}


def refuse_unsupported(body: dict[str, Any], harmless_values: Mapping[str, tuple[Any, ...]]) -> None:
    for name, value in body.items():
        if name in harmless_values and value is not None and value not in harmless_values[name]:
            raise unsupported(name)


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class StreamOptions(WireModel):
    include_usage: bool = False


class Options(WireModel):
    model: ModelName
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    best_of: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)  # beyond these, logits overflow
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    min_tokens: Count = 0
    ignore_eos: bool = False
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], BeforeValidator(_listed)] = Field([], max_length=64)
    stop_token_ids: list[Count] = Field([], max_length=64)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=128)

    def conversation(
        self,
        source: Dialogue | RawPrompts,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
        may_call_tools: bool = False,
    ) -> Conversation:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "It may only equal 'n'.")
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise invalid("min_tokens", "it is above the output limit")
        # vLLM refuses a top_p of 0, which at OpenAI means the likeliest token alone.
        top_p, top_k = (1.0, 1) if self.top_p == 0 else (self.top_p, self.top_k)
        sampling = Sampling(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=None if self.seed == -1 else self.seed,  # vLLM's and llama.cpp's "no seed"
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids or None,
            logit_bias=self.logit_bias or None,
            logprobs=logprobs,
            prompt_logprobs=logprobs if echo else None,
        )
        delivery = Delivery(
            stream=self.stream,
            stream_usage=self.stream_options.include_usage,
            stop=[stop for stop in self.stop if stop],
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            echo=echo,
        )
        constraint = read_constraint(self.response_format, self.structured_outputs)
        if constraint and self.ignore_eos:
            raise invalid("ignore_eos", "constrained output ends with an end token, which cannot be ignored")
        if constraint and self.min_tokens:
            raise invalid("min_tokens", "constrained output may have to end sooner")
        return Conversation(self.model, source, sampling, delivery, self.n, constraint, may_call_tools, self.cache_salt)
