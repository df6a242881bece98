"""The kernels that vLLM picks for each kind of model, with and without a toolkit."""

import re
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.cuda.machines import CARDS, Machine

KINDS = ["dense", "fp8", "moe", "fp8 moe", "linear attention", "latent attention", "gpt-oss"]
NEEDS_NVCC = re.compile("flashinfer|trtllm|deepgemm", re.IGNORECASE)
# Cases that would not start without a toolkit, if they were left to vLLM. Each has a pattern, since releases rename
# their kernels.
WITH_A_TOOLKIT = {
    "L40S": {"fp8 cache": "FlashInferBackend", "two cards": "FlashInfer sampler"},
    "H100": {"fp8": "FlashInferFp8DeepGemm", "linear attention": "flashinfer GDN"},
    "B200": {
        "dense": "FlashInferBackend",
        "fp8": "DeepGemmFp8Block|FlashInferTrtllmFp8Block",
        "latent attention": "FlashInferMLABackend",
        "gpt-oss": "TrtLlmMxfp4ExpertsMonolithic",
        "two cards": "FlashInfer fused all-reduce",
    },
}
# As much of what `vllm download-kernels` installs as FlashInfer's import needs.
CUBIN_PACKAGE = """
import importlib.metadata, os
__version__ = importlib.metadata.version("flashinfer-cubin")
def get_cubin_dir(): return os.path.dirname(__file__)
"""


@pytest.fixture(scope="module")
def models(sources):
    return {kind: {"source": sources[kind]} for kind in KINDS} | {
        "fp8 cache": {"source": sources["dense"], "engine": {"kv_cache_dtype": "fp8"}},
        "two cards": {"source": sources["dense"], "engine": {"tensor_parallel_size": 2}},
    }


@pytest.mark.parametrize(("card", "toolkit"), [("L40S", None), ("H100", None), ("B200", 12)])
def test_with_no_usable_toolkit_no_kernel_needs_nvcc(tmp_path, sources, models, card, toolkit):
    """vLLM takes any nvcc for a usable one, so an old toolkit is the harder case."""
    asked = models | {"sparse attention": {"source": sources["sparse attention"]}}
    kernels = Machine(tmp_path, card, toolkit=toolkit).ask("kernel_choices", asked)
    assert "only on DeepGEMM" in kernels.pop("sparse attention")
    assert [(name, each) for name in models for each in kernels[name] if NEEDS_NVCC.search(each)] == []
    assert all(any(each.endswith("Backend") for each in kernels[kind]) for kind in KINDS), kernels


@pytest.mark.parametrize("card", CARDS)
def test_with_a_toolkit_vllm_keeps_its_own_choices(tmp_path, models, card):
    expected = WITH_A_TOOLKIT[card]
    kernels = Machine(tmp_path, card, toolkit=13).ask("kernel_choices", {name: models[name] for name in expected})
    for name, pattern in expected.items():
        assert re.search(pattern, " ".join(kernels[name]), re.IGNORECASE), kernels


def test_prebuilt_kernels_bring_flashinfer_back_and_the_users_variable_wins(tmp_path, models):
    machine = Machine(tmp_path, "B200", toolkit=None)
    (tmp_path / "flashinfer_cubin.py").write_text(CUBIN_PACKAGE)
    for name in ("cubin", "jit_cache"):
        (info := tmp_path / f"flashinfer_{name}-0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: flashinfer-{name}\nVersion: {version('flashinfer-python')}\n")
    asked = {name: models[name] for name in ("fp8", "two cards")}
    kernels = machine.ask("kernel_choices", asked, PYTHONPATH=str(tmp_path), VLLM_USE_FLASHINFER_SAMPLER="0")
    assert kernels["two cards"] == ["FlashInfer all-reduce", "FlashInfer fused all-reduce"]
    assert kernels["fp8"] in (
        ["CutlassFp8BlockScaledMMKernel", "FlashInferBackend"],
        ["FlashInferBackend", "FlashInferTrtllmFp8BlockLinearKernel"],  # as 0.36 prefers
    )


def test_the_engine_finds_the_environments_ninja_though_nothing_activated_it(tmp_path, sources):
    code = f"""
import shutil, sys
from tests.cuda.engine_configs import our_config
our_config({{"source": {sources["dense"]!r}}})
assert shutil.which("ninja") == sys.prefix + "/bin/ninja"
"""
    Machine(tmp_path, "H100", toolkit=13).run("-c", code, PATH="/usr/bin:/bin")


def test_a_worker_and_the_model_families_import_without_flashinfer(tmp_path):
    modules = ["v1.worker.gpu.model_runner", "compilation.passes.pass_manager"]
    modules += ["model_executor.warmup.kernel_warmup", "distributed.device_communicators.all2all"]
    modules += ["distributed.device_communicators.flashinfer_pcie_ipc_all_reduce"]
    if Version(version("vllm")) < Version("0.34"):
        modules += ["v1.worker.gpu_model_runner"]
    families = ["Qwen3_5MoeForConditionalGeneration", "Glm4MoeForCausalLM", "MiniMaxM2ForCausalLM", "LlamaForCausalLM"]
    families += ["Llama4ForConditionalGeneration", "Mistral3ForConditionalGeneration", "NemotronHForCausalLM"]
    families += ["Gemma3ForConditionalGeneration", "Gemma4ForConditionalGeneration", "GraniteMoeHybridForCausalLM"]
    code = f"""
import importlib
import deployments.engine.vllm_worker
from vllm import ModelRegistry
from tests.cuda.card import described_card
with described_card():
    for name in {modules}: importlib.import_module("vllm." + name)
    for name in {families}: ModelRegistry.models[name].load_model_cls()
"""
    Machine(tmp_path, "B200", toolkit=None).run("-c", code)
