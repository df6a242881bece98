"""vLLM's engine in the gateway's terms. Import it only once the process's environment is set."""

import itertools
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from deployments.engine.scheduler import MADE_TOKENS, SCHEDULER
from deployments.link.messages import Job
from gateway.conversation import Constraint
from gateway.errors import ConfigError, GatewayError, unavailable
from gateway.events import EngineChunk, TokenScore
from gateway.formats.vllm_grammars import structured_outputs
from gateway.preprocess.limits import ModelFacts


def start_llm(args: Any, device: str) -> Any:
    built_for = "cpu" if current_platform.is_cpu() else "gpu"
    if built_for != device:
        raise ConfigError(
            f"device: it is placed on a {device.upper()}, but the installed vLLM is the {built_for.upper()} build. "
            f"Set `device: {built_for}`, or run `make install DEVICE={device}`"
        )
    return AsyncLLM.from_engine_args(args)


class Engine:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._lora_ids = itertools.count(1)
        model = llm.model_config
        self.facts = ModelFacts(
            window=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            slots=llm.scheduler_config.max_num_seqs,
            sampling_defaults=model.get_diff_sampling_param(),
        )

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    def shutdown(self) -> None:
        self._llm.shutdown()

    async def load_lora(self, source: str, folder: str) -> Any:
        """Ahead of any request for it, since an adapter that fails to load inside a step kills the engine."""
        lora = LoRARequest(source, next(self._lora_ids), folder)
        await self._llm.add_lora(lora)
        return lora

    async def generate(
        self, job: Job, choice: int, settings: dict[str, Any], lora: Any = None
    ) -> AsyncGenerator[EngineChunk, None]:
        """One sequence. Closing the generator aborts it."""
        made = (job.made[choice] if job.made else None) or []
        prompt, constraint, switches = job.prompts[choice // job.n] + made, job.constraint, job.reasoning_switches
        if made and constraint and self._llm.scheduler_config.scheduler_cls != SCHEDULER:
            raise unavailable("The model's replica was lost, and its scheduler cannot resume a grammar.", "not_resumed")
        try:
            params = SamplingParams(
                **settings,
                structured_outputs=structured_outputs(constraint) if constraint else None,
                extra_args={MADE_TOKENS: len(made)} if made else None,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                skip_clone=True,
            )
            outputs = self._llm.generate(
                tokens_input(prompt, cache_salt=job.cache_salt),
                params,
                uuid.uuid4().hex,
                lora_request=lora,
                reasoning_ended=switches is None,
                reasoning_parser_kwargs={"chat_template_kwargs": switches} if switches else None,
            )
            async with aclosing(outputs):
                async for output in outputs:
                    yield _chunk(output, choice, prompt, params)
        except VLLMClientError as error:
            raise _refusal(error, constraint) from None
        except GracefulHTTPError as error:
            raise unavailable(error.message, "overloaded") from None


def _refusal(error: Any, constraint: Constraint | None) -> GatewayError:
    param = getattr(error, "parameter", None)
    if constraint and not param:
        kind = constraint.kind.replace("json_schema", "JSON schema")
        return GatewayError(f"The {kind} cannot be used: {error}", 400, "invalid_value", "response_format")
    return GatewayError(str(error), 400, "invalid_value", param)


def _chunk(output: Any, choice: int, prompt: list[int], params: Any) -> EngineChunk:
    delta = output.outputs[0]
    if delta.finish_reason not in (None, "stop", "length"):
        raise GatewayError(f"The engine gave up on this request ({delta.finish_reason}).", 500, "engine_error")
    chunk = EngineChunk(delta.token_ids, choice, delta.finish_reason, output.num_cached_tokens or 0)
    if delta.logprobs:
        chunk.logprobs = [_score(*pair, params.logprobs) for pair in zip(delta.token_ids, delta.logprobs, strict=True)]
    if output.prompt_logprobs:
        chunk.prompt_logprobs = [
            _score(token_id, scores, params.prompt_logprobs) if scores else None
            for token_id, scores in zip(prompt, output.prompt_logprobs, strict=True)
        ]
    return chunk


def _score(token_id: int, scores: dict[int, Any], alternatives: int) -> TokenScore:
    ranked = sorted(((other, score.logprob) for other, score in scores.items()), key=lambda pair: -pair[1])
    return TokenScore(scores[token_id].logprob, ranked[:alternatives])
