"""vLLM's CPU worker, which a seed no longer stops, and whose penalties count a resumed reply's earlier tokens.

vLLM samples a token after each part of a long prompt, throws it away, and winds the request's random generator back.
A CPU's generator cannot be wound back, and the error ends the engine. Here it is not drawn from in the first place.
"""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from deployments.engine.vllm_scheduler import penalized_tokens


class Worker(CPUWorker):  # type: ignore[misc]
    def load_model(self, *arguments: Any, **named: Any) -> None:
        super().load_model(*arguments, **named)
        if not self.use_v2_model_runner:  # the scheduler does this for the other runner
            _resume_penalties(self.model_runner)

    def sample_tokens(self, grammar_output: Any) -> Any:
        runner = self.model_runner
        generators = {} if self.use_v2_model_runner else runner.input_batch.generators
        unused = {row: generators.pop(row) for row in [*generators] if runner.discard_request_mask.np[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(unused)


def _resume_penalties(runner: Any) -> None:
    apply = runner.sampler.apply_penalties

    def earlier_output(id: str) -> list[int]:
        request = runner.requests[id]
        count = penalized_tokens(request.sampling_params)
        return list(request.prompt_token_ids[len(request.prompt_token_ids) - count :])

    def apply_with_earlier_output(logits: Any, metadata: Any, outputs: list[list[int]]) -> Any:
        if not metadata.no_penalties:
            rows = zip(runner.input_batch.req_ids, outputs, strict=True)
            outputs = [earlier_output(id) + output for id, output in rows]
        return apply(logits, metadata, outputs)

    runner.sampler.apply_penalties = apply_with_earlier_output
