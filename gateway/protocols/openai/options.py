"""The request fields that Chat and Completions share."""

from typing import Any

from pydantic import Field

from gateway.conversation import Conversation, Delivery, Input
from gateway.errors import unsupported
from gateway.protocols.common.fields import CacheSalt, ModelName, SamplingFields, Stops
from gateway.protocols.common.wire import WireModel
from gateway.protocols.openai.constraints import ResponseFormat, StructuredOutputs, read_constraint

MAX_CHOICES = 1024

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


class StreamOptions(WireModel):
    include_usage: bool = False


class Options(SamplingFields):
    model: ModelName
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    best_of: int | None = None
    stop: Stops = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: CacheSalt | None = None

    def conversation(
        self, source: Input, max_tokens: int | None, logprobs: int | None, echo: bool = False
    ) -> Conversation:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "It may only equal 'n'.")
        delivery = Delivery(
            stream=self.stream,
            stream_usage=self.stream_options.include_usage,
            stop=self.stop,
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            echo=echo,
        )
        constraint = read_constraint(self.response_format, self.structured_outputs)
        return Conversation(
            model=self.model,
            input=source,
            sampling=self.sampling(max_tokens, logprobs, echo),
            delivery=delivery,
            n=self.n,
            constraint=constraint,
            cache_salt=self.cache_salt,
            constraint_param="structured_outputs" if self.structured_outputs else "response_format",
            is_strict=bool(self.response_format and self.response_format.is_strict),
        )
