"""This part of the engine refuses the requests that vLLM would accept, and then fail on inside a step.

An error in a step ends the engine, and with it every other request. On a GPU an id beyond the vocabulary may instead
overwrite the scores of another request. The limits that need no tokenizer are in `gateway.preprocess.limits`.
"""

import traceback
from functools import cached_property
from typing import Any

from packaging.version import Version
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams

from deployments.link.messages import Job
from deployments.util.log import logger
from gateway.conversation import Sampling
from gateway.errors import GatewayError, invalid, unsupported
from gateway.preprocess.limits import ModelFacts, beyond_vocabulary, logprobs_param, settle_sampling
from gateway.vllm_versions import installed_version

MAX_STOP_TOKEN_IDS = 128  # with `min_tokens`, and including the model's own
_SCORES_CHOSEN_TOKENS_OF_DRAFTS = Version("0.34")
# For these, the sampler uses each of the prompt's ids as an index.
_READERS_OF_THE_PROMPT = ("prompt_logprobs", "presence_penalty", "frequency_penalty", "repetition_penalty")
_NEUTRAL_VALUES = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "prompt_logprobs": None, "seed": None}
# A step keeps these on the card while it sorts them, which takes some hundreds of MiB that vLLM has not set aside.
_MAX_LOGPROBS_IN_A_STEP = 1 << 24
_USUAL_ALTERNATIVES = 20  # vLLM's default limit, which holds for an engine of any size


class StepChecks:
    """A replica checks each job with this before it gives any of its choices to the engine."""

    def __init__(self, llm: Any, facts: ModelFacts) -> None:
        self._llm = llm
        self._facts = facts
        self._vocab_size = facts.vocab_size

    def check(self, job: Job, expanded: dict[str, Any] | None = None) -> None:
        """Raise GatewayError for a job that a step would fail on. `expanded` is the input of one that has images."""
        for prompt in job.prompts:
            if max(prompt) >= self._vocab_size:
                self._check_only_images_are_beyond(prompt, job, expanded)

        sampling = job.sampling
        banned_ids: set[int] = set()
        if sampling.bad_words:
            banned_ids |= self._check_bad_words(sampling.bad_words)
        if sampling.min_tokens and (sampling.stop_token_ids or sampling.allowed_token_ids):
            banned_ids |= self._check_stop_tokens(sampling)
        if sampling.allowed_token_ids and banned_ids.issuperset(sampling.allowed_token_ids):
            raise invalid("allowed_token_ids", "'bad_words' or 'min_tokens' forbids every one of them")

        if sampling.logprob_token_ids and self._loses_chosen_scores():
            raise unsupported("logprob_token_ids", "With speculative decoding, it needs vLLM 0.34 or newer.")
        self._check_logprobs_fit(job)

    def _check_logprobs_fit(self, job: Job) -> None:
        """vLLM works out as many alternatives for every row of a step as any one of its requests asks for."""
        scheduler = self._llm.scheduler_config
        if job.sampling.logprobs:
            rows = scheduler.max_num_seqs * (1 + self._llm.vllm_config.num_speculative_tokens)
            self._check_alternatives(logprobs_param(job.input_param), job.sampling.logprobs, rows, "max_num_seqs")
        if job.sampling.prompt_logprobs:
            rows = scheduler.max_num_batched_tokens
            self._check_alternatives("prompt_logprobs", job.sampling.prompt_logprobs, rows, "max_num_batched_tokens")

    def _check_alternatives(self, param: str, count: int, rows: int, setting: str) -> None:
        if count == -1:  # it asks for all tokens
            count = self._vocab_size
        most = max(_MAX_LOGPROBS_IN_A_STEP // rows, _USUAL_ALTERNATIVES)
        if count > most:
            problem = f"over {most} could exhaust the engine's memory. An engine with a smaller `{setting}` takes more"
            raise invalid(param, problem)

    def _check_only_images_are_beyond(self, prompt: list[int], job: Job, expanded: dict[str, Any] | None) -> None:
        """A tokenizer can have more tokens than its model. Only an image's are replaced before they are looked up."""
        text_ids = list(prompt)
        if expanded:
            for image in expanded["mm_placeholders"]["image"]:
                text_ids[image.offset : image.offset + image.length] = [0] * image.length
        if max(text_ids) >= self._vocab_size:
            raise beyond_vocabulary(job.input_param, max(text_ids))

        settings = settle_sampling(job.sampling, len(prompt), self._facts)
        for name in _READERS_OF_THE_PROMPT:
            if not _has_effect(name, settings.get(name)):
                continue
            detail = "This model cannot use it beside images."
            if getattr(job.sampling, name) is None:
                detail += f" Its own default is {settings[name]}, so send {_NEUTRAL_VALUES.get(name, 0)}."
            raise unsupported(name, detail)

    def _check_bad_words(self, words: list[str]) -> set[int]:
        """Return the tokens that the words forbid at every place."""
        try:
            params = SamplingParams(bad_words=words)
            params.update_from_tokenizer(self._llm.renderer.tokenizer)
        except VLLMClientError as error:
            raise invalid("bad_words", str(error).rstrip(".")) from None

        spellings = params.bad_words_token_ids
        token_ids = [id for spelling in spellings for id in spelling]
        most = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
        if len(token_ids) > most:
            problem = f"with and without a space in front, they have {len(token_ids)} tokens, and may have {most}"
            raise invalid("bad_words", problem)
        if max(token_ids) >= self._vocab_size:
            raise beyond_vocabulary("bad_words", max(token_ids))
        return {spelling[0] for spelling in spellings if len(spelling) == 1}

    def _check_stop_tokens(self, sampling: Sampling) -> set[int]:
        """Return the tokens that `min_tokens` forbids at first."""
        stop_ids = self._own_stop_ids.union(sampling.stop_token_ids or ())
        if len(stop_ids) > MAX_STOP_TOKEN_IDS:
            problem = f"with 'min_tokens', they and the model's own end tokens may be {MAX_STOP_TOKEN_IDS} in all"
            raise invalid("stop_token_ids", problem)
        return stop_ids

    @cached_property
    def _own_stop_ids(self) -> set[int]:
        params = SamplingParams()
        generation_config = self._llm.model_config.try_get_generation_config()
        params.update_from_generation_config(generation_config, self._llm.renderer.tokenizer.eos_token_id)
        return set(params.all_stop_token_ids)

    def _loses_chosen_scores(self) -> bool:
        """Say whether a step that checks a draft would leave out the logprobs of `logprob_token_ids`."""
        if not self._llm.vllm_config.speculative_config:
            return False
        return Version(installed_version() or "0") < _SCORES_CHOSEN_TOKENS_OF_DRAFTS


def sampling_defaults_of(llm: Any) -> dict[str, Any]:
    """Return the model's sampling defaults, without one for which vLLM would refuse every sampled request."""
    defaults = dict(llm.model_config.get_diff_sampling_param())
    refuses_min_p = llm.vllm_config.speculative_config and hasattr(SamplingParams, "_validate_spec_decode")
    if refuses_min_p and defaults.get("min_p"):
        logger.warning(
            "The model's default `min_p` of %s is not used, since speculative decoding needs vLLM 0.35 for it.",
            defaults.pop("min_p"),
        )
    return defaults


def refusal_of_setting(error: Exception, settings: dict[str, Any]) -> GatewayError | None:
    """Return the client's error for a refusal of vLLM's that names no parameter, unless it is about a grammar."""
    frames = traceback.walk_tb(error.__traceback__)
    is_about_grammar = any("structured_output" in frame.f_code.co_name for frame, _ in frames)
    if is_about_grammar or getattr(error, "parameter", None):
        return None

    message = str(error)
    words = message.replace("prompt logprobs", "prompt_logprobs").replace(",", " ").split()
    for name, value in settings.items():
        if name in words and _has_effect(name, value):
            return unsupported(name, message)
    return GatewayError(message, 400, "invalid_value")


def _has_effect(name: str, value: Any) -> bool:
    return value not in (None, _NEUTRAL_VALUES.get(name, 0))
