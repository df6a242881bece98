"""A hybrid model needs a block of the cache for each sequence, and vLLM refuses to start if it has too few.

Their number is known only once the weights are loaded. So a start that fails for that reason is made again.
"""

import re
from collections.abc import Callable
from typing import Any

from deployments.engine.processes import EngineProcesses
from deployments.engine.startup import LogTail, root_cause
from deployments.util.log import logger
from gateway.errors import ConfigError

_ADVICE = re.compile(r"lower max_num_seqs to at most (\d+)")
# A start measures the card anew, so the second may find a few blocks less than the first.
_MOST_STARTS = 3


def start_with_slots_that_fit(start: Callable[[dict[str, Any]], Any], settings: dict[str, Any]) -> Any:
    """Return what `start` makes of the settings. A `max_num_seqs` that is among them is never changed."""
    if "max_num_seqs" in settings:
        return start(settings)

    starts_left = _MOST_STARTS
    while True:
        log = LogTail()
        try:
            return start(settings)
        except Exception as error:
            starts_left -= 1
            # Each data-parallel rank names its own number.
            blocks = min(map(int, _ADVICE.findall(f"{error}\n{log.read()}")), default=0)
            if not blocks or not starts_left:
                # The log also has the errors of earlier starts, so the cause is found here.
                raise ConfigError(root_cause(error, log)) from error

        EngineProcesses().kill_and_wait()
        logger.warning(
            "The cache has room for the states of only %d sequences, so the engine starts again with that many. "
            "To save this start, set `engine.max_num_seqs` to it or less.",
            blocks,
        )
        settings = settings | {"max_num_seqs": blocks}
