"""vLLM's CPU worker, which a seed no longer stops.

vLLM samples a token after each part of a long prompt, throws it away, and winds the request's random generator back.
A CPU's generator cannot be wound back, and the error ends the engine. Here it is not drawn from in the first place.
"""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):  # type: ignore[misc]
    def sample_tokens(self, grammar_output: Any) -> Any:
        runner = self.model_runner
        generators = {} if self.use_v2_model_runner else runner.input_batch.generators
        unused = {row: generators.pop(row) for row in [*generators] if runner.discard_request_mask.np[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(unused)
