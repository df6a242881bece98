"""This module notes what explains a local attempt's cache miss later: the hashes of its prompt."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from deployments.explain.comparisons import Comparisons
from deployments.ingress.catalog.local import GenerativeModel
from deployments.ingress.pipeline.attempt_result import AttemptResult
from deployments.ingress.pipeline.route import RoutedRequest
from gateway.conversation import Dialogue, ReplyPlan
from gateway.explain.misses import FEWEST_TOKENS, EndedTurn, SeenTurn
from gateway.explain.prompt_hashes import anchors_of, hashes_of, id_of_reply
from gateway.preprocess.prepare import EngineRequest
from gateway.usage.records import printable


@dataclass(slots=True)
class CacheNotes:
    seen: SeenTurn
    anchors: list[str]
    reads_cache: bool  # vLLM computes the whole of a prompt whose logprobs are asked for
    id_of_reply: str | None = None

    def ended(self, result: AttemptResult, model: GenerativeModel) -> EndedTurn | None:
        """Return the turn, if an engine has read its prompt."""
        if result.first_token_at is None or result.destination is None:
            return None
        unix_offset_s = time.time() - time.monotonic()
        tokens = result.usage.prompt_tokens
        read_at = result.first_token_at + unix_offset_s
        seen = replace(self.seen, tokens=tokens, replica=result.destination.replica, read_at=read_at)
        block_tokens = 0
        if self.reads_cache:
            block_tokens = _block_tokens(model)
        began_at = result.began_at + unix_offset_s
        return EndedTurn(seen, self.anchors, self.id_of_reply, began_at, result.usage.cached_tokens, block_tokens)


def notes_of(routed: RoutedRequest, name: str, prepared: EngineRequest) -> CacheNotes | None:
    """Hash a conversation's prompt, unless nobody will ask about it."""
    conversation = prepared.conversation
    prompt = prepared.prompts[0]
    is_recorded = routed.config.store is not None and len(prompt.token_ids) >= FEWEST_TOKENS
    if not (is_recorded or conversation.cache_question) or not isinstance(conversation.input, Dialogue):
        return None
    if routed.caller.replay or routed.continuation.journal_inputs:
        return None
    hashes = hashes_of(conversation.input, prompt.text, name)
    seen = SeenTurn(hashes, len(prompt.token_ids), printable(routed.caller.request_id))
    reads_cache = conversation.sampling.prompt_logprobs is None
    return CacheNotes(seen, anchors_of(hashes, conversation.cache_salt), reads_cache)


async def with_comparison(
    plan: ReplyPlan, notes: CacheNotes, prepared: EngineRequest, model: GenerativeModel, comparisons: Comparisons
) -> ReplyPlan:
    """Answer the request's question about the cache, and let a later request name this one's reply."""
    question = prepared.conversation.cache_question
    if question is None:
        return plan
    salt = prepared.conversation.cache_salt
    own_id = plan.id
    if plan.opened:
        own_id = plan.opened.response_id.removeprefix("resp_")
    notes.id_of_reply = id_of_reply(own_id, salt)
    comparisons.remember(notes.id_of_reply, notes.seen)
    if question.earlier_reply is None:
        return plan
    comparison = await comparisons.compare(id_of_reply(question.earlier_reply, salt), notes.seen, _block_tokens(model))
    return replace(plan, cache_comparison=comparison)


def _block_tokens(model: GenerativeModel) -> int:
    if model.last_facts is None:
        return 0
    return model.last_facts.cache_block
