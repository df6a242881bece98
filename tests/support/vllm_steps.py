"""vLLM's real scheduler and output processor, wired as in a replica. Only the model between them is made up.

It needs no kernel, so it runs on the official wheel of any release.
"""

import inspect
import time
from collections import defaultdict
from unittest.mock import patch

import numpy
import torch
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

from deployments.engine.sequence import SequenceRequest
from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_arguments import engine_args, inspecting_in_process
from deployments.engine.vllm_engine import Engine, _sampling_params
from deployments.engine.vllm_fast_path import TokenFastPath
from deployments.engine.vllm_outputs import chunk_of
from deployments.engine.vllm_scheduler import create_config
from deployments.link.messages import Job
from gateway.config.models import ModelSpec
from gateway.conversation import Sampling
from gateway.events import EngineChunk

_BLOCK_SIZE = 16
_BLOCKS = 1000
_DEADLINE_S = 60


def logprob_of(token_id):
    """Return the made-up model's logprob for a token. Each token has its own, which float32 holds exactly."""
    return -float(token_id)


def engine_config(source, **engine):
    engine = {"max_model_len": 512, "async_scheduling": False, "enable_prefix_caching": False} | engine
    plan = EnginePlan(ModelSpec(name="m", source=source, engine=engine), "gpu")
    args = engine_args(source, plan.settings | {"block_size": _BLOCK_SIZE, "enforce_eager": True})
    # The platform would look for its kernels.
    with patch.object(type(current_platform), "check_and_update_config"), inspecting_in_process():
        config = create_config(args, None)
    config.cache_config.num_gpu_blocks = _BLOCKS
    return config


def _one_layer():
    shape = {"block_size": _BLOCK_SIZE, "num_kv_heads": 1, "head_size": 16, "dtype": torch.float32}
    if hasattr(caches, "KVCacheGroupSpec"):  # before 0.35
        return caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**shape))

    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    return caches.KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(caches.AttentionSpec(**shape))})


def cache_config():
    return caches.KVCacheConfig(_BLOCKS, [], [_one_layer()])


class Reply:
    """This is one request. Its model writes the `wanted` ids where a grammar lets it, and else the lowest that may."""

    def __init__(self, prompt, params, wanted):
        self.prompt = prompt
        self.params = params
        self.wanted = list(wanted)
        self.chunks = []
        self.slow_outputs = 0
        self.last_output = None
        self.error = None
        self.is_over = False

    @property
    def token_ids(self):
        return [token_id for chunk in self.chunks for token_id in chunk.token_ids]

    @property
    def scores(self):
        return [score for chunk in self.chunks for score in chunk.logprobs]

    def next_token(self, mask):
        wanted = self.wanted.pop(0) if self.wanted else None
        if mask is None:
            return wanted
        allowed = numpy.flatnonzero(numpy.unpackbits(mask.view(numpy.uint8), bitorder="little"))
        if wanted in allowed:
            return wanted
        return int(allowed[0])


class Steps:
    def __init__(self, config, end_id, stream_interval=1, slice_size=100):
        self._end_id = end_id
        self._slice_size = slice_size
        self._replies = {}
        self.stats = IterationStats()

        self._start(config)

        # To choose a constraint, an engine needs only its config.
        self._engine = Engine.__new__(Engine)
        self._engine._llm = config
        self._engine._bounds_whitespace = True

        names = inspect.signature(OutputProcessor).parameters
        with_stats = {"collect_stats" if "collect_stats" in names else "log_stats": True}
        self._processor = OutputProcessor(None, stream_interval=stream_interval, **with_stats)
        self._fast_path = TokenFastPath(self._processor)

    def _start(self, config):
        self.grammars = StructuredOutputManager(config)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=cache_config(),
            structured_output_manager=self.grammars,
            block_size=_BLOCK_SIZE,
        )

    def add(self, prompt, wanted=(), grammar=None, made=(), is_thinking=False, grammar_token_s=1, **settings):
        job = Job(None, 0, 0, [prompt], "messages", 1, Sampling(), None, None, grammar_token_s=grammar_token_s)
        if grammar:
            job.constraint = grammar.constraint
            job.lark = grammar.lark
        sequence = SequenceRequest(job, 0, {"max_tokens": len(wanted)} | settings, list(made))
        constraint = self._engine._constraint_of(sequence)
        params = _sampling_params(sequence, constraint)
        params.update_from_generation_config({}, self._end_id)
        if constraint:
            params.structured_outputs._backend = "xgrammar"

        id = str(len(self._replies))
        sent = EngineCoreRequest(id, sequence.prompt, None, params, None, 0.0, None, None, None, external_req_id=id)
        sent.reasoning_ended = not is_thinking
        self._processor.add_request(sent, None)
        request = Request.from_engine_core_request(sent, None)
        self.grammars.grammar_init(request)
        self.scheduler.add_request(request)
        self._replies[id] = Reply(sequence.prompt, params, wanted)
        return self._replies[id]

    def run(self):
        deadline = time.monotonic() + _DEADLINE_S
        while not all(reply.is_over for reply in self._replies.values()):
            assert time.monotonic() < deadline
            self.step()

    def step(self):
        scheduled = self.scheduler.schedule()
        grammars = self.scheduler.get_grammar_bitmask(scheduled)
        sampled = self._sample(list(scheduled.num_scheduled_tokens), grammars)
        for outputs in self.scheduler.update_from_output(scheduled, sampled).values():
            self._process(MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(outputs)))

    def _sample(self, ids, grammars):
        masks = defaultdict(lambda: None)
        if grammars:
            masks.update(zip(grammars.structured_output_request_ids, grammars.grammar_bitmask, strict=True))

        # A runner orders its batch as it likes.
        ids = ids[::-1]
        tokens = [self._replies[id].next_token(masks[id]) for id in ids]
        fields = {"req_ids": ids, "sampled_token_ids": [[token] for token in tokens]}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
            fields["req_id_to_index"] = {id: row for row, id in enumerate(ids)}
        output = ModelRunnerOutput(**fields)
        if any(self._replies[id].params.logprobs is not None for id in ids):
            table = numpy.array([[token, token] for token in tokens])
            scores = numpy.vectorize(logprob_of)(table).astype(numpy.float32)
            output.logprobs = LogprobsLists(table, scores, numpy.ones(len(ids), int))
        return output

    def _process(self, step):
        """Hand a step to the output processor in slices, as `AsyncLLM` does."""
        for start in range(0, len(step.outputs), self._slice_size):
            named = {}
            if hasattr(step, "packed_logprobs"):
                named = {"packed_logprobs": step.packed_logprobs, "first_output_idx": start}
            outputs = step.outputs[start : start + self._slice_size]
            for output in self._processor.process_outputs(outputs, 1.0, self.stats, **named).request_outputs:
                self._deliver(output)

    def _deliver(self, output):
        reply = self._replies[output.request_id]
        reply.slow_outputs += 1
        reply.last_output = output
        reply.is_over = output.finished
        try:
            reply.chunks.append(chunk_of(output, 0, reply.prompt, reply.params))
        except Exception as error:
            reply.error = error
        if reply.params.logprobs is None:
            self._fast_path.receivers[output.request_id] = lambda ids: reply.chunks.append(EngineChunk(ids, 0))
