"""A prefill pool on vLLM's real engine core, scheduler and NIXL leases, on any release. Nothing is copied."""

import asyncio
import itertools
import sys
from unittest.mock import MagicMock, patch

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest, core
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from deployments.engine.remote_prefill import CacheUse, Transfer
from deployments.engine.sequence import SequenceRequest
from deployments.engine.settings import _NIXL
from deployments.engine.vllm_engine import _sampling_params
from deployments.engine.vllm_transfers import Transfers
from deployments.link.messages import Job, PrefillJob
from gateway.conversation import Sampling
from tests.support.tiny_model import write_tiny_model
from tests.support.vllm_steps import Reply, Steps, cache_config, engine_config

PROMPT = list(range(1000, 1100))  # six whole blocks, and four tokens
END_ID = 2
TOKEN = 700


class Core(Steps):
    """This is one pool's engine. It has the methods of `AsyncLLM` that `Transfers` calls."""

    def _start(self, config):
        executor = MagicMock(max_concurrent_batches=1)
        executor.get_kv_connector_handshake_metadata.return_value = None
        with (
            patch.object(core.EngineCore, "_initialize_kv_caches", return_value=cache_config()),
            patch.multiple(core, freeze_gc_heap=MagicMock(), enable_envs_cache=MagicMock()),
        ):
            self._core = core.EngineCore(config, lambda *_, **__: executor, False)
        self.scheduler = self._core.scheduler
        self.vllm_config = config
        self.scheduler_config = config.scheduler_config
        self._numbers = itertools.count()
        self.fetches = {}  # what the workers were told to copy

        # Only the worker's own code for leases runs. The rest of it needs NIXL and a cache.
        self._worker = MagicMock(pcp_rank=0, _reqs_to_send={}, _reqs_to_process=set())
        self._worker._has_inflight_send.return_value = False

        self.engine_core = MagicMock(AsyncMPClient, core_engines=[b"rank 0"])
        self.engine_core.add_request_async.side_effect = self._add_request
        self.engine_core.call_utility_async.side_effect = self._call
        self.engine_core._call_utility_async.side_effect = self._call
        self.transfers = Transfers(self)

    @property
    def cache_share(self):
        return self.scheduler.kv_cache_manager.usage

    def _call(self, name, *arguments, engine=None):
        return getattr(self._core, name)(*arguments)

    def _add_request(self, sent):
        self._processor.add_request(sent, None)
        self._core.add_request(*self._core.preprocess_add_request(sent))

    async def submit(self, engine_input, params, id, lora_request=None, **_):
        prompt = engine_input["prompt_token_ids"]
        params.update_from_generation_config({}, END_ID)
        full_id = f"{id}-{next(self._numbers)}"  # vLLM adds to an id too
        salt = engine_input.get("cache_salt")
        sent = EngineCoreRequest(full_id, prompt, None, params, None, 0.0, lora_request, salt, None, external_req_id=id)
        reply = Reply(prompt, params, [TOKEN] * params.max_tokens)
        self._replies |= {id: reply, full_id: reply}
        await self.engine_core.add_request_async(sent)
        return reply

    async def generate(self, *arguments, **named):
        reply = await self.submit(*arguments, **named)
        self.run()
        yield reply.last_output

    async def abort(self, id):
        self._core.abort_requests(self._processor.abort_requests([id], internal=False))

    def step(self, fetched=None):
        scheduled = self.scheduler.schedule()
        self.fetches |= scheduled.kv_connector_metadata.reqs_to_recv
        expired = set()
        NixlPullConnectorWorker.start_load_kv(self._worker, scheduled.kv_connector_metadata)
        NixlPullConnectorWorker._reap_expired_send_leases(self._worker, expired)

        sampled = self._sample(list(scheduled.num_scheduled_tokens), None)
        sampled.kv_connector_output = KVConnectorOutput(finished_sending=expired, finished_recving=fetched)
        for outputs in self.scheduler.update_from_output(scheduled, sampled).values():
            self._process(MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(outputs)))
        return sum(scheduled.num_scheduled_tokens.values())

    def prefill(self, id, prompt=PROMPT, salt=None, lora=None):
        source, _ = asyncio.run(self.transfers.prefill(PrefillJob(id, prompt, salt, None), lora, 0, None))
        return source

    def cache_use(self, prompt=PROMPT, salt=None, lora=None):
        return asyncio.run(self.transfers.cache_use(PrefillJob("", prompt, salt, None), lora, None))

    def settle(self):
        """Step for as long as the engine would by itself, up to a few times."""
        for _ in range(5):
            if self.scheduler.has_requests():
                self.step()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def engine(source, role, **settings):
    settings = {"enable_prefix_caching": True, "kv_transfer_config": _NIXL | {"kv_role": role}} | settings
    return Core(engine_config(source, **settings), END_ID)


@pytest.fixture
def prefiller(source):
    return engine(source, "kv_producer")


@pytest.fixture
def decoder(source):
    return engine(source, "kv_consumer")


def decode(decoder, transfer):
    job = Job(None, 0, 0, [PROMPT], "prompt", 1, Sampling(), None, None)
    request = SequenceRequest(job, 0, {"max_tokens": 3}, transfer=transfer)
    decoder.transfers.hold_until_sent("reply", transfer)
    return asyncio.run(decoder.submit({"prompt_token_ids": PROMPT}, _sampling_params(request, None), "reply"))


def test_a_decoder_fetches_the_prefillers_blocks_and_does_not_read_the_prompt_again(prefiller, decoder):
    source = prefiller.prefill("a")
    reply = decode(decoder, Transfer(source, CacheUse(0, 0), None))
    assert decoder.step() == 0

    ((id, fetch),) = decoder.fetches.items()
    (blocks,) = prefiller.scheduler.kv_cache_manager.get_block_ids(fetch.remote.request_id)
    assert len(blocks) == 7
    assert [list(group) for group in fetch.remote.block_ids] == [blocks]

    decoder.step(fetched={id})
    assert decoder.step() == 1
    decoder.run()
    assert reply.token_ids == [TOKEN] * 3


def test_a_release_frees_the_blocks_of_that_prompt_alone(prefiller):
    prefiller.prefill("kept", PROMPT[::-1])
    share_of_one = prefiller.cache_share
    prefiller.prefill("dropped")
    prefiller.settle()
    assert prefiller.cache_share == pytest.approx(2 * share_of_one)

    asyncio.run(prefiller.transfers.release("dropped"))
    prefiller.settle()
    assert prefiller.cache_share == share_of_one > 0


def test_a_release_that_comes_first_keeps_the_prompt_from_being_read(prefiller):
    asyncio.run(prefiller.transfers.release("a"))
    assert prefiller.prefill("a") is None
    assert prefiller.cache_share == 0


def test_a_transfer_is_released_only_if_its_request_never_reached_the_engine(prefiller, decoder):
    release = MagicMock()
    transfer = Transfer(prefiller.prefill("a"), CacheUse(0, 0), release)
    decode(decoder, transfer)
    decoder.transfers.release_if_unsent("reply")
    assert release.call_count == 0

    decoder.transfers.hold_until_sent("cancelled", transfer)
    decoder.transfers.release_if_unsent("cancelled")
    assert release.call_count == 1


def test_a_look_up_counts_only_the_blocks_of_the_same_salt_and_lora_and_takes_none(prefiller):
    lora = LoRARequest("poet", 1, "folder")
    assert prefiller.cache_use() == (0, 96)

    prefiller.prefill("plain", PROMPT[:40])
    prefiller.prefill("salted", PROMPT[:50], salt="s")
    prefiller.prefill("tuned", PROMPT[:70], lora=lora)
    share = prefiller.cache_share

    assert prefiller.cache_use() == (32, 64)
    assert prefiller.cache_use(salt="s") == (48, 48)
    assert prefiller.cache_use(lora=lora) == (64, 32)
    assert prefiller.cache_use(salt="other") == (0, 96)
    assert prefiller.cache_share == share


def test_with_no_prefix_cache_nothing_is_cached_or_added(source):
    prefiller = engine(source, "kv_producer", enable_prefix_caching=False)
    prefiller.prefill("a")
    assert prefiller.cache_use() == (0, 0)


def test_nixls_thread_waits_for_events_and_does_not_spin(decoder):
    from vllm.distributed import nixl_utils

    bindings = sys.modules[nixl_utils.NixlWrapper.__module__].nixlBind
    configs = []

    def config(usual=bindings.nixlAgentConfig):
        configs.append(usual())
        return configs[-1]

    with patch.object(bindings, "nixlAgentConfig", config):
        nixl_utils.NixlWrapper("agent", nixl_utils.nixl_agent_config(backends=[]))
    assert [config.pthrDelay for config in configs] == [1000]
