"""These are the parts of a GPU engine's start that run with no card."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from vllm.compilation.compiler_interface import InductorAdaptor
from vllm.config import CompilationConfig, CUDAGraphMode, SchedulerConfig
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.attention.backend import AttentionCGSupport

from deployments.engine import fitting, startup
from deployments.engine.engine_thought import HARMONY_REASONING
from deployments.engine.fitting import start_with_slots_that_fit
from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_scheduler import SCHEDULER
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError
from tests.support.made_up import MadeUpModel
from tests.support.vllm_steps import engine_config


def test_triton_has_one_cache_whether_or_not_a_start_compiles_the_model(monkeypatch, tmp_path):
    knobs = pytest.importorskip("triton.knobs")

    def cache_of_a_start(compiles, variables):
        with monkeypatch.context() as start:
            for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
                start.setenv(name, "")
                start.delenv(name)
            for name, value in variables.items():
                start.setenv(name, value)
            if compiles:
                InductorAdaptor.__new__(InductorAdaptor).initialize_cache(str(tmp_path / "hash of the config"))
            return knobs.cache.dir

    assert cache_of_a_start(True, {}) != cache_of_a_start(False, {})

    monkeypatch.delenv("TRITON_HOME", raising=False)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    ours = EnginePlan(ModelSpec(name="m", source="org/m"), "gpu").environment()
    assert cache_of_a_start(True, ours) == str(tmp_path / "triton")
    assert cache_of_a_start(False, ours) == str(tmp_path / "triton")


@pytest.mark.parametrize(("prefill", "is_as_nixl_needs"), [({}, True), (None, False)])
def test_both_pools_keep_a_hybrid_models_state_as_nixl_needs_it(monkeypatch, prefill, is_as_nixl_needs):
    for pool in ModelSpec(name="m", source="org/m", prefill=prefill).pools:
        with monkeypatch.context() as start:
            start.delenv("VLLM_SSM_CONV_STATE_LAYOUT", raising=False)
            for name, value in EnginePlan(pool, "gpu").environment().items():
                start.setenv(name, value)
            # This is the value that NIXL asserts, read past vLLM's two caches.
            start.setattr(mamba_utils, "envs", _UncachedVariables())
            assert (mamba_utils.get_conv_state_layout.__wrapped__() == "DS") == is_as_nixl_needs


class _UncachedVariables:
    def __getattr__(self, name):
        from vllm.envs import environment_variables

        return environment_variables[name]()


@pytest.mark.parametrize(
    "fields",
    [{"engine": {"kv_offloading_size": 8}, "prefill": {}}, {"prefill": {"engine": {"kv-offloading-size": 8}}}],
)
def test_offloading_is_refused_in_either_pool(fields):
    with pytest.raises(ValueError, match="kv_offloading_size"):
        ModelSpec(name="m", source="org/m", **fields)


def test_the_engine_is_told_how_gpt_oss_marks_a_thought(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    tokenizer = MadeUpModel(tmp_path).tokenizer
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)

    config = engine_config(str(tmp_path), reasoning_parser="openai_gptoss", reasoning_config=HARMONY_REASONING)
    assert config.reasoning_config.enabled
    assert tokenizer.decode(config.reasoning_config.reasoning_start_token_ids) == "<|channel|>analysis<|message|>"
    assert tokenizer.decode(config.reasoning_config.reasoning_end_token_ids) == "<|end|>"


class HybridEngine:
    """Each start finds the next number of blocks, and runs vLLM's own check. Only the log tells why one has failed."""

    def __init__(self, log, *blocks):
        self._log = log
        self._blocks = list(blocks)
        self.tried = []

    def start(self, settings):
        slots = settings.get("max_num_seqs", 1024)
        self.tried.append(slots)
        try:
            self._check(slots, self._blocks.pop(0))
        except Exception as error:
            with self._log.open("a") as log:
                log.write(f"(EngineCore pid=1) ERROR 01-01 [core.py:1] {type(error).__name__}: {error}\n")
            raise RuntimeError("Engine core initialization failed. See root cause above.") from None
        return slots

    def _check(self, slots, blocks):
        if blocks is None:
            raise MemoryError("the card is full")
        resolve = CompilationConfig(cudagraph_mode=CUDAGraphMode.FULL_DECODE_ONLY).resolve_cudagraph_mode_and_sizes
        cache = SimpleNamespace(has_mamba_layers=True, num_blocks=blocks)
        resolve(AttentionCGSupport.ALWAYS, None, kv_cache_config=cache, max_num_reqs=slots)


@pytest.fixture
def log(tmp_path, monkeypatch):
    file = tmp_path / "worker.out"
    file.touch()
    monkeypatch.setattr(startup, "worker_log_files", lambda: [file])
    # In a replica these are the failed engine's processes. Here they would be those of other tests.
    monkeypatch.setattr(fitting, "EngineProcesses", lambda: SimpleNamespace(kill_and_wait=lambda: None))
    return file


@pytest.mark.parametrize(
    ("blocks", "tried"), [([2000], [1024]), ([300, 310], [1024, 300]), ([300, 298, 299], [1024, 300, 298])]
)
def test_a_hybrid_model_starts_with_as_many_sequences_as_fit(log, blocks, tried):
    engine = HybridEngine(log, *blocks)
    assert start_with_slots_that_fit(engine.start, {}) == tried[-1]
    assert engine.tried == tried


def test_the_users_own_number_of_sequences_is_not_changed(log):
    with pytest.raises(RuntimeError):
        start_with_slots_that_fit(HybridEngine(log, 300, 300).start, {"max_num_seqs": 512})


@pytest.mark.parametrize(("blocks", "cause"), [([300, None], "the card is full"), ([300, 200, 100], "at most 100")])
def test_a_later_start_that_fails_gives_its_own_cause(log, blocks, cause):
    with pytest.raises(ConfigError, match=cause):
        start_with_slots_that_fit(HybridEngine(log, *blocks).start, {})


def test_the_engines_process_warns_of_another_scheduler_and_not_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    ours = engine_config(MadeUpModel(tmp_path).source).scheduler_config
    assert ours.scheduler_cls == SCHEDULER
    another = SchedulerConfig.default_factory(scheduler_cls="collections.OrderedDict")

    code = "import pickle, sys\nfor config in pickle.load(sys.stdin.buffer): config.get_scheduler_cls()"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps([ours, another]), capture_output=True)
    logged = (done.stdout + done.stderr).decode()
    assert done.returncode == 0, logged
    assert "collections.OrderedDict" in logged
    assert SCHEDULER not in logged
