"""On the same card, a replica's engine gets the config that `vllm serve`'s does."""

import pytest

from deployments.engine.settings import EnginePlan
from gateway.config.models import ModelSpec
from tests.cuda.machines import CARDS, Machine

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
CASES = {
    "chat": ("dense", {}),
    "a whole card as a share": ("dense", {"gpus": 1}),
    "throughput mode": ("dense", {"engine": {"performance_mode": "throughput"}}),
    "a grammar setting": ("dense", {"engine": {"structured_outputs_config": {"enable_in_reasoning": True}}}),
    "speculation": ("dense", {"engine": {"speculative_config": NGRAM}}),
    "tensor parallel": ("fp8", {"engine": {"tensor_parallel_size": 2}}),
    "expert parallel": ("moe", {"engine": {"data_parallel_size": 2, "enable_expert_parallel": True}}),
    "embed": ("embedder", {"task": "embed"}),
    "rerank": ("reranker", {"task": "rerank"}),
}

# Every difference that is meant.
FAIRNESS = {"scheduler_config.policy": "'priority'"}
GENERATION = {
    "scheduler_config.scheduler_cls": "'deployments.engine.vllm_scheduler.resuming_scheduler'",
    "structured_outputs_config.backend": "'xgrammar'",
}
POOLING = {"model_config.runner": "'pooling'"}  # vLLM's `auto` comes to the same
RANDOM = ("instance_id", "master_port", "master_port_list")

STEPS = {"L40S": ("2048", "256"), "H100": ("8192", "1024"), "B200": ("16384", "1024")}


@pytest.fixture(scope="module")
def models(sources):
    return {name: {"source": sources[kind], **fields} for name, (kind, fields) in CASES.items()}


@pytest.fixture(scope="module", params=CARDS)
def card(request):
    return request.param


@pytest.fixture(scope="module")
def configs(card, models, tmp_path_factory):
    return Machine(tmp_path_factory.mktemp(card), card, toolkit=13).ask("engine_configs", models)


@pytest.mark.parametrize("case", CASES)
def test_only_the_meant_settings_differ(configs, models, case):
    ours, served = configs[case]["ours"], configs[case]["vllm"]
    names = [name for name in ours.keys() | served.keys() if not name.endswith(RANDOM)]
    meant = FAIRNESS | (POOLING if "task" in models[case] else GENERATION)
    assert {name: ours.get(name) for name in names if ours.get(name) != served.get(name)} == meant


def test_a_step_is_sized_by_the_card(card, configs):
    ours = configs["chat"]["ours"]
    assert (ours["scheduler_config.max_num_batched_tokens"], ours["scheduler_config.max_num_seqs"]) == STEPS[card]
    assert ours["scheduler_config.async_scheduling"] == "True"


@pytest.mark.parametrize("case", CASES)
def test_a_head_with_no_card_plans_for_every_slot(card, configs, models, case):
    def planned(**fields):
        return EnginePlan(ModelSpec(name="m", **models[case], **fields), "gpu").slots

    served = configs[case]["vllm"]
    slots = int(served["scheduler_config.max_num_seqs"]) * int(served["parallel_config.data_parallel_size"])
    assert planned() >= planned(accelerator_type=card) == slots
