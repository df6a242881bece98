"""Ray Serve LLM, with its batching timer at 0."""

from ray.llm._internal.serve.constants import RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING
from ray.llm._internal.serve.core.server.llm_server import LLMServer
from ray.llm._internal.serve.engines.vllm import vllm_models
from ray.serve.llm import LLMConfig, build_openai_app

from tests.support.vllm_serve import plain_settings

# On a CPU it would put the worker in a process apart from the engine, and the two would spin on both cores.
vllm_models.EXECUTOR_BACKEND_MP = "uni"


class Server(LLMServer):
    """Makes its replica import this module."""


def build(plan):
    one = {"autoscaling_config": {"min_replicas": 1, "initial_replicas": 1, "max_replicas": 1}}
    one |= {"max_ongoing_requests": 16384, "ray_actor_options": {"num_cpus": 0.1}}
    on_cpu = {"accelerator_config": {"kind": "cpu"}, "placement_group_config": {"bundles": [{"CPU": 0.1}]}}
    model = LLMConfig(
        model_loading_config={"model_id": plan.model.name, "model_source": plan.model.source},
        engine_kwargs=plain_settings(plan),
        experimental_configs={"stream_batching_interval_ms": 0},
        deployment_config=one,
        runtime_env={"env_vars": plan.environment()},
        server_cls=Server,
        **(on_cpu if plan.device == "cpu" else {}),
    )
    ingress = {} if RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING else {"ingress_deployment_config": one}
    return build_openai_app({"llm_configs": [model], **ingress})
