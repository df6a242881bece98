from tests.cuda.machines import Machine


def test_a_hybrid_model_with_a_prefill_pool_has_the_layout_that_nixl_asserts(tmp_path, sources):
    code = f"""
from tests.cuda.engine_configs import our_config
config = our_config({{"source": {sources["linear attention"]!r}, "prefill": {{}}}})
assert config.model_config.is_hybrid
assert config.kv_transfer_config.kv_connector == "NixlConnector"
assert not config.scheduler_config.disable_hybrid_kv_cache_manager

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
assert is_conv_state_dim_first()

from deployments.engine.vllm_holding import rereads_replies
assert rereads_replies(config)
"""
    Machine(tmp_path, "H100", toolkit=13).run("-c", code)
