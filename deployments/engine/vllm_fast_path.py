"""The tokens in the middle of a reply take a short way out of vLLM.

For every token, vLLM builds two objects and wakes its request's task. That is over a third of a replica's work,
and only a reply's first and last outputs need it.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

# vLLM passes over an output of a request that it does not know, as it does after an abort.
_TAKEN = SimpleNamespace(request_id=None)


class TokenFastPath:
    """This hands a request's tokens straight to its receiver, and leaves all other outputs to vLLM."""

    def __init__(self, output_processor: Any) -> None:
        self.receivers: dict[str, Callable[[list[int]], None]] = {}  # by request id
        self._processor = output_processor
        self._process = output_processor.process_outputs
        output_processor.process_outputs = self._process_outputs

    def _process_outputs(self, outputs: list[Any], timestamp: float, iteration_stats: Any, **named: Any) -> Any:
        states = self._processor.request_states
        # From 0.36, a step's logprobs come in one table, in which vLLM finds an output's row by its place in the list.
        keeps_places = named.get("packed_logprobs") is not None
        others = []
        for output in outputs:
            state = states.get(output.request_id)
            receive = None
            # With a longer interval vLLM may be holding earlier tokens, which these would overtake.
            if state and output.finish_reason is None and state.stream_interval == 1:
                receive = self.receivers.get(state.external_req_id)

            if receive:
                self._processor._update_stats_from_output(state, output, timestamp, iteration_stats)
                receive(output.new_token_ids)
                if keeps_places:
                    others.append(_TAKEN)
            else:
                others.append(output)
        return self._process(others, timestamp, iteration_stats, **named)
