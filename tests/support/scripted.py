"""A stand-in for vLLM's engine object that replays a script, inside the real replica.

The script is JSON in the prompt, made by `script(...)`.
"""

import asyncio
import json
import os
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace

from deployments.app import _assemble, _assemble_model
from deployments.engine.replica import EngineReplica
from deployments.engine.vllm_scheduler import MADE_TOKENS
from gateway.config.models import read_models
from gateway.tokenizer import tokenizer_of
from tests.support.scripted_speech import hear, process_for_engine

_START = "SCRIPT:"


def script(say="", *, group=1, wait_s=0, pace_s=0, repeat=1, then="stop"):
    """`then` is stop, hang, stall (hang, but stop once resumed), raise, error (vLLM's finish reason) or die."""
    # Escaped, so that markers in what it will say are not in the prompt.
    return _START + json.dumps([say, group, wait_s, pace_s, repeat, then]).replace("<", "\\u003c")


_UNSCRIPTED = script(" a", repeat=20, pace_s=0.005)


class _OutputProcessor:
    """The part of vLLM's that the replica's fast path replaces. So scripted tokens take that path too."""

    def __init__(self):
        self.request_states = {}
        self.fast_steps = 0

    def process_outputs(self, outputs, timestamp, iteration_stats):
        return outputs

    def _update_stats_from_output(self, state, output, timestamp, iteration_stats):
        self.fast_steps += 1


class ScriptedLLM:
    errored = False

    def __init__(self, plan):
        self._tokenizer = tokenizer_of(plan.model)
        self._decode = lru_cache(8)(lambda token_ids: self._tokenizer.decode(list(token_ids)))  # once for all choices
        self.scheduler_config = SimpleNamespace(**{"max_num_seqs": 256, "max_num_batched_tokens": 2048} | plan.settings)
        parallel = SimpleNamespace(data_parallel_size=plan.model.ranks)
        self.vllm_config = SimpleNamespace(parallel_config=parallel, kv_transfer_config=None, speculative_config=None)
        self.model_config = SimpleNamespace(
            max_model_len=plan.settings["max_model_len"],
            get_vocab_size=lambda: len(self._tokenizer),
            get_diff_sampling_param=dict,
            encoder_config=None,
            max_logprobs=20,
            hf_config=SimpleNamespace(id2label={0: "score"}),
            try_get_generation_config=dict,
            is_hybrid=False,
            is_attention_free=False,
            get_sliding_window=lambda: None,
            attention_chunk_size=None,
        )
        self.vllm_config.num_speculative_tokens = 0
        self.vllm_config.structured_outputs_config = SimpleNamespace(backend="xgrammar", disable_any_whitespace=False)
        self.vllm_config.model_config = self.model_config
        self.vllm_config.cache_config = SimpleNamespace(enable_prefix_caching=True, block_size=16)
        self.output_processor = _OutputProcessor()
        self.engine_core = SimpleNamespace(get_supported_tasks_async=self.get_supported_tasks)
        tokenizer = SimpleNamespace(
            encode=self._tokenizer.encode,
            eos_token_id=self._tokenizer.eos_token_id,
            max_token_id=len(self._tokenizer) - 1,
        )
        self.renderer = SimpleNamespace(
            mm_processor=None, tokenizer=tokenizer, process_for_engine_async=process_for_engine
        )

    async def get_supported_tasks(self):
        return ["generate", "embed", "classify", "transcription"]

    async def encode(self, prompt, params, request_id, **_):
        import torch

        yield SimpleNamespace(outputs=SimpleNamespace(data=torch.rand(1024 if params.task == "embed" else 1)))

    def get_num_unfinished_requests(self):
        return len(self.output_processor.request_states)

    def shutdown(self):
        self.errored = True

    def _script_in(self, token_ids):
        _, start, rest = self._decode(tuple(token_ids[-4096:])).rpartition(_START)
        return json.JSONDecoder().raw_decode(rest if start else _UNSCRIPTED.removeprefix(_START))[0]

    async def generate(self, prompt, params, request_id, **_):
        if "encoder_prompt" in prompt:
            yield hear(self._tokenizer, prompt, params)
            return
        token_ids, made = prompt["prompt_token_ids"], (params.extra_args or {}).get(MADE_TOKENS, 0)
        say, group, wait_s, pace_s, repeat, then = self._script_in(token_ids[: len(token_ids) - made])
        then = then if then != "stall" else "stop" if made else "hang"
        tokens = self._tokenizer.encode(say, add_special_tokens=False) * repeat
        tokens += [self._tokenizer.eos_token_id] if then == "stop" else []
        assert token_ids[len(token_ids) - made :] == tokens[:made], "a resumed prompt ends with the reply so far"
        del tokens[:made]
        reason = "length" if len(tokens) > params.max_tokens else "stop" if then == "stop" else None
        del tokens[params.max_tokens :]
        states = self.output_processor.request_states
        states[request_id] = SimpleNamespace(external_req_id=request_id, stream_interval=1)
        try:
            await asyncio.sleep(wait_s)
            for start in range(0, len(tokens), group):
                finish = reason if start + group >= len(tokens) else None
                step = SimpleNamespace(
                    request_id=request_id, new_token_ids=tokens[start : start + group], finish_reason=finish
                )
                for left in self.output_processor.process_outputs([step], 0.0, None):
                    yield _scored(_output(left.new_token_ids, left.finish_reason), params, [] if start else token_ids)
                await asyncio.sleep(pace_s)
            if reason is None:
                yield await self._misbehave(then)
        finally:
            del states[request_id]

    async def _misbehave(self, how):
        if how == "hang":
            await asyncio.Event().wait()
        if how == "raise":
            raise RuntimeError("scripted failure")
        if how == "die":
            await asyncio.sleep(0.2)
            os._exit(1)
        return _output([], "error")


def _output(token_ids, finish_reason):
    from vllm.outputs import CompletionOutput, RequestOutput

    delta = CompletionOutput(0, "", token_ids, None, None, finish_reason=finish_reason)
    return RequestOutput("", None, None, None, [delta], finish_reason is not None)


def _scored(output, params, prompt):
    def scores(token_ids, alternatives):
        others = dict.fromkeys(range(100, 100 + alternatives), score := SimpleNamespace(logprob=-1.0, rank=1))
        return [others | {each: score} for each in token_ids]

    if params.logprobs is not None:
        output.outputs[0].logprobs = scores(output.outputs[0].token_ids, params.logprobs)
    if prompt and params.prompt_logprobs is not None:
        output.prompt_logprobs = [None, *scores(prompt[1:], params.prompt_logprobs)]
    return output


class ProbedReplica(EngineReplica):
    _served, _stalled, _misdirects, _stalls = 0, 0, False, False

    async def __init__(self, plan, prefillers=None):
        self._prompt_tokens = Counter()
        await super().__init__(plan, prefillers)

    def _start_llm(self):
        llm = super()._start_llm()
        update = llm.output_processor._update_stats_from_output

        def update_and_count(state, output, *others):
            if stats := output.prefill_stats:
                self._prompt_tokens.update(computed=stats.num_computed_tokens, fetched=stats.num_external_cached_tokens)
            update(state, output, *others)

        llm.output_processor._update_stats_from_output = update_and_count
        return llm

    async def misdirect_next_transfer(self):
        self._misdirects = True

    async def stall_next_answer(self):
        """Of a prefiller, once its engine has read the prompt."""
        self._stalls = True

    async def stall_next_grammar(self):
        """Of a decoder, before its engine gets the request."""
        processor = self._engine._llm.input_processor
        usual = processor.process_inputs_async

        async def stall(*_, **__):
            processor.process_inputs_async = usual
            await self._stall()

        processor.process_inputs_async = stall

    async def _stall(self):
        self._stalls, self._stalled = False, self._stalled + 1
        await asyncio.Future()

    async def prefill(self, *arguments):
        source, misdirects, self._misdirects = await super().prefill(*arguments), self._misdirects, False
        if self._stalls:
            await self._stall()
        return source | {"remote_engine_id": "another"} if misdirects else source

    async def _serve(self, *arguments):
        self._served += 1
        return await super()._serve(*arguments)

    async def probe(self):
        running = self._engine._llm.get_num_unfinished_requests()
        return {"pid": os.getpid(), "running": running, "served": self._served, "links": len(self._uplinks._links)} | {
            "threads": os.environ.get("OMP_NUM_THREADS"),
            "prompt_tokens": dict(self._prompt_tokens),
            "stalled": self._stalled,
            "cache_share": self._engine.load.cache_share,
        }


class ScriptedReplica(ProbedReplica):
    def _spare_process(self):
        return None

    def _start_llm(self):
        if self._plan.model.name.endswith("-broken"):
            raise RuntimeError("this model is broken")
        return ScriptedLLM(self._plan)

    async def probe(self):
        return await super().probe() | {"fast_steps": self._engine._llm.output_processor.fast_steps}


class LogicalReplica(ProbedReplica):
    """Placed on logical GPUs, while real vLLM computes on the processor."""

    async def __init__(self, plan, prefillers=None):
        self._tokens_by_rank, self._most_in_a_step = Counter(), 0
        await super().__init__(replace(plan, device="cpu", cpu_workers=99), prefillers)

    def _start_llm(self):
        llm = super()._start_llm()
        receive = llm.engine_core.get_output_async

        async def receive_and_count():
            step = await receive()
            for output in step.outputs:
                self._tokens_by_rank[step.engine_index] += len(output.new_token_ids)
                self._most_in_a_step = max(self._most_in_a_step, len(output.new_token_ids))
            return step

        llm.engine_core.get_output_async = receive_and_count
        return llm

    async def probe(self):
        seen = {"tokens_by_rank": self._tokens_by_rank, "most_in_a_step": self._most_in_a_step}
        return await super().probe() | seen | {"is_async": self._engine._llm.scheduler_config.async_scheduling}


def _replica_class(model):
    kinds = {"scripted": ScriptedReplica, "logical": LogicalReplica, "": ProbedReplica}
    return next(kinds[each] for each in kinds if model.name.startswith(each))


def build(args):
    """`deployments.app:build`, in which the start of a model's name picks its kind of replica."""
    return _assemble(read_models(args), _replica_class)


def build_model(args):
    return _assemble_model(args, _replica_class)
