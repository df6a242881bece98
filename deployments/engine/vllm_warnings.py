"""vLLM warns that a scheduler which is not its own may turn asynchronous scheduling off. Ours never does."""

import logging
from typing import Self


class QuietSchedulerName(str):
    """A scheduler that is named with this gets no such warning.

    vLLM logs it in the engine's process, before it imports the scheduler's module. All that runs there any sooner is
    the unpickling of the config, which makes this name again.
    """

    def __new__(cls, name: str) -> Self:
        logging.getLogger("vllm.config.scheduler").addFilter(_is_about_another_scheduler)
        return super().__new__(cls, name)


def _is_about_another_scheduler(record: logging.LogRecord) -> bool:
    return not any(isinstance(argument, QuietSchedulerName) for argument in record.args or ())
