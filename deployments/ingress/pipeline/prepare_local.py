"""This module makes a request ready for a local model: it reads, renders and tokenizes it, and builds its grammar."""

import time
from contextlib import suppress
from functools import cache, partial

from msgspec import structs

from deployments.explain.comparisons import Comparisons
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.catalog.local import GenerativeModel, PoolingModel
from deployments.ingress.pipeline import budgeting
from deployments.ingress.pipeline.attempt_result import AttemptResult
from deployments.ingress.pipeline.cache_notes import CacheNotes, notes_of, with_comparison
from deployments.ingress.pipeline.fetch_images import expanded, with_loaded_images
from deployments.ingress.pipeline.generate import Generating, job_for
from deployments.ingress.pipeline.guarding import Guarding, returned_as_sent
from deployments.ingress.pipeline.history import ResponseHistory, WholeFields
from deployments.ingress.pipeline.pool import Pooling
from deployments.ingress.pipeline.reply import JsonReply
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.util.threads import compute
from gateway.captures.drafts import LocalDraft
from gateway.conversation import Conversation, Opened, ReplyPlan
from gateway.errors import GatewayError
from gateway.preprocess.prepare import EngineRequest, accepted, with_grammar, with_prompts
from gateway.protocols import read_batch, read_conversation, read_next_turn
from gateway.protocols.common.dropped import dropped_headers
from gateway.protocols.common.old_images import images_in, not_shown
from gateway.protocols.responses.body import also_repeating
from gateway.routing.prefix_hashes import PrefixHashes, prefix_hashes_of

_FACTS_WAIT_S = 2


class LocalPreparer:
    def __init__(
        self,
        adapter: AdapterSupervisor,
        history: ResponseHistory,
        grammars: GrammarChecker,
        guarding: Guarding,
        comparisons: Comparisons,
    ) -> None:
        self._adapter = adapter
        self._history = history
        self._grammars = grammars
        self._guarding = guarding
        self._comparisons = comparisons

    async def generation(
        self, routed: RoutedRequest, name: str, model: GenerativeModel, lora: str | None, opened: Opened | None
    ) -> Generating:
        whole = await self._history.whole_fields(routed, model)
        save = None
        if routed.operation.is_stored:
            save = await self._history.saving(routed, whole.fields)

        conversation, is_small = await self._read(routed, name, model, whole)
        prepared, prefix, notes = await self._prepared(routed, name, model, lora, conversation, is_small)
        plan = _plan_for(routed, model, prepared, lora, opened)
        if notes:
            plan = await with_comparison(plan, notes, prepared, model, self._comparisons)

        if routed.key.has_budget:
            with suppress(GatewayError):
                await model.facts(_FACTS_WAIT_S)  # its window bounds what the request reserves
            prepared = await budgeting.local(routed, name, prepared, model.known_facts())

        link = await self._adapter.link()
        job = job_for(prepared, link.address, lora, routed.config.limits.grammar_token_s)
        draft = None
        if routed.is_drafted:
            draft = LocalDraft(prepared, model.vocabulary, plan.fingerprint, lambda: model.last_facts)
            job.returns_prompt = True
        return Generating(
            routed=routed,
            plan=plan,
            result=AttemptResult(name),
            link=link,
            before_end=save,
            model=model,
            job=job,
            draft=draft,
            cache_notes=notes,
            prefix=prefix,
            dropped=prepared.dropped,
        )

    async def pooling(self, routed: RoutedRequest, model: PoolingModel) -> Pooling:
        incoming, _ = await self._guarding.request_for(routed, model.name, model)
        batch = await compute(routed.is_small, partial(read_batch, routed.operation, incoming.fields))
        return Pooling(
            routed=routed, plan=routed.bare_plan(), result=AttemptResult(model.name), model=model, batch=batch
        )

    async def count_tokens(self, routed: RoutedRequest, model: GenerativeModel) -> JsonReply:
        counting = routed.operation.counting
        assert counting, "only an operation that has a counting route is counted"
        whole = await self._history.whole_fields(routed, model)
        conversation, is_small = await self._read(routed, routed.first_name, model, whole)
        conversation = await compute(is_small, partial(accepted, model.chat, conversation))
        build = partial(model.prompts.build, conversation.input, salt=conversation.cache_salt)
        (prompt,) = await compute(is_small, build)

        token_ids = await expanded(prompt, model, routed.config)
        dropped = conversation.dropped | not_shown(conversation.input, prompt.images)
        return JsonReply(counting.body(len(token_ids)), dropped_headers(dropped))

    async def _prepared(
        self,
        routed: RoutedRequest,
        name: str,
        model: GenerativeModel,
        lora: str | None,
        conversation: Conversation,
        is_small: bool,
    ) -> tuple[EngineRequest, PrefixHashes, CacheNotes | None]:
        if conversation.may_be_cut:
            with suppress(GatewayError):
                await model.facts()  # the cut depends on the window
        chat = model.chat
        prompted = cache(partial(with_prompts, chat, routed.operation, conversation, model.known_facts()))

        def prepare() -> tuple[EngineRequest, PrefixHashes, CacheNotes | None]:
            prepared = with_grammar(chat, prompted())
            prefix = prefix_hashes_of(prepared.conversation, prepared.prompts[0].token_ids, lora)
            return prepared, prefix, notes_of(routed, name, prepared)

        if not chat.output.may_constrain(conversation):
            return await compute(is_small, prepare)
        # A new grammar may take long to check, so then this runs again, in its turn among other keys' grammars.
        return await self._grammars.run(prepare, routed.key.party)

    async def _read(
        self, routed: RoutedRequest, name: str, model: GenerativeModel, whole: WholeFields
    ) -> tuple[Conversation, bool]:
        """Read the guarded fields into a conversation, with its images and its key's salt. Say if it is small."""
        incoming, is_small = await self._guarding.request_for(routed, name, model, whole)
        read = partial(read_next_turn, routed.operation, incoming.fields, routed.key.salted(None))
        if incoming.is_large:  # nothing could interrupt the search for one huge message
            read = partial(read_conversation, routed.operation, incoming.fields)
        conversation = await compute(is_small, read)
        source = await with_loaded_images(conversation.input, model, routed.config.images)
        dropped = incoming.dropped | conversation.dropped | not_shown(conversation.input, images_in(source))
        salt = routed.key.salted(conversation.cache_salt)
        if routed.scored_tokens:  # The likeliest token shows whether the prompt's own ties with it.
            sampling = structs.replace(conversation.sampling, prompt_logprobs=1)
            conversation = structs.replace(conversation, sampling=sampling)
        return structs.replace(conversation, input=source, cache_salt=salt, dropped=dropped), is_small


def _plan_for(
    routed: RoutedRequest, model: GenerativeModel, prepared: EngineRequest, lora: str | None, opened: Opened | None
) -> ReplyPlan:
    plan = prepared.reply_plan(routed.new_reply_id(), time.time())
    plan = structs.replace(plan, opened=opened, fingerprint=model.fingerprint_with(lora))
    if routed.is_drafted:
        plan = structs.replace(plan, is_transcribed=True, scored_tokens=routed.scored_tokens)
    facts = model.known_facts()
    if facts:
        plan = structs.replace(plan, window=facts.window, sampling_defaults=facts.sampling_defaults)
    return routed.framed(also_repeating(plan, returned_as_sent(routed)))
