"""This is vLLM's CPU worker with two repairs: one for seeds, and one for the penalties of a resumed reply.

Both are for the V1 model runner, which is gone from 0.34.
"""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from deployments.engine.vllm_scheduler import has_v2_runner, penalized_tokens


class Worker(CPUWorker):  # type: ignore[misc]
    def load_model(self, *arguments: Any, **named: Any) -> None:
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
