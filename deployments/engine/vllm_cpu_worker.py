"""This is vLLM's CPU worker with repairs for seeds, for the penalties of a resumed reply, and for Mamba-2 layers.

The first two are for the V1 model runner, which is gone from 0.34.
"""

from typing import Any

from packaging.version import Version
from vllm.v1.worker.cpu_worker import CPUWorker

from deployments.engine.vllm_scheduler import has_v2_runner, penalized_tokens
from gateway.vllm_versions import installed_version

_KEEPS_STATES_OF_CHUNKS = Version("0.36")


class Worker(CPUWorker):  # type: ignore[misc]
    def load_model(self, *arguments: Any, **named: Any) -> None:
        has_states = self.model_config.is_hybrid or self.model_config.is_attention_free
        if has_states and Version(installed_version() or "0") < _KEEPS_STATES_OF_CHUNKS:
            _cache_states_between_steps()
        super().load_model(*arguments, **named)
        # For the V2 runner, our scheduler makes this repair.
        if not has_v2_runner(self):
            _resume_penalties(self.model_runner)

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Sample without drawing from the generator of a request whose token will be thrown away.

        vLLM samples a token after each part of a long prompt, throws it away, and winds the request's random generator
        back. A CPU's generator cannot be wound back, and that error would end the engine.
        """
        if has_v2_runner(self):
            return super().sample_tokens(grammar_output)

        generators = self.model_runner.input_batch.generators
        unused = {}
        for row in list(generators):
            if self.model_runner.discard_request_mask.np[row]:
                unused[row] = generators.pop(row)

        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(unused)


def _cache_states_between_steps() -> None:
    """Have the scheduler end a step wherever a Mamba-2 layer's state is to be cached, as it does for other such layers.

    vLLM would take that state from the middle of a step. The CPU's kernel keeps only each sequence's last one, so the
    engine would end, or give a sequence the state of another.
    """
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    if hasattr(MambaBase, "get_cache_checkpoint_alignment"):  # from 0.35
        MambaMixer2.get_cache_checkpoint_alignment = MambaBase.get_cache_checkpoint_alignment
    else:
        MambaMixer2.get_kv_cache_spec = MambaBase.get_kv_cache_spec


def _resume_penalties(runner: Any) -> None:
    """Make penalties count the tokens at the end of a resumed request's prompt as its output."""
    apply = runner.sampler.apply_penalties

    def earlier_output(id: str) -> list[int]:
        request = runner.requests[id]
        start = len(request.prompt_token_ids) - penalized_tokens(request.sampling_params)
        return list(request.prompt_token_ids[start:])

    def apply_with_earlier_output(logits: Any, metadata: Any, outputs: list[list[int]]) -> Any:
        if not metadata.no_penalties:
            rows = zip(runner.input_batch.req_ids, outputs, strict=True)
            outputs = [earlier_output(id) + output for id, output in rows]
        return apply(logits, metadata, outputs)

    runner.sampler.apply_penalties = apply_with_earlier_output
