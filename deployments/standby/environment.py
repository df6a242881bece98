"""A standby must import vLLM under the variables that the replicas which it forks would have."""

import json
import os
import sys
from collections.abc import Mapping

from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_spare_process import openmp_preload

# A replica sets these for itself, and vLLM reads them only when it starts an engine.
_OF_EACH_REPLICA = ("OMP_NUM_THREADS", "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "VLLM_SSM_CONV_STATE_LAYOUT")


def environment_for(plan: EnginePlan, users_variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a replica of the plan has when it imports vLLM, but for its model's token."""
    defaults = plan.environment()
    if plan.device == "cpu":
        defaults |= openmp_preload()
    environment = defaults | dict(os.environ) | dict(users_variables)

    cache_folder = plan.model.hub_options["cache_dir"]
    if cache_folder:
        environment["HF_HUB_CACHE"] = cache_folder
    for name in _OF_EACH_REPLICA:
        if name not in users_variables:
            environment.pop(name, None)
    return environment | {"PYTHONPATH": os.pathsep.join(sys.path)}


def import_kind(plan: EnginePlan) -> str:
    """Return a text that is equal for two plans if they give the same variables."""
    is_eager_on_cpu = plan.device == "cpu" and plan.settings["enforce_eager"] is True
    return json.dumps([plan.device, is_eager_on_cpu, plan.model.hub_options["cache_dir"]])
