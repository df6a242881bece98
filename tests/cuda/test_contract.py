from tests.cuda.machines import Machine


def test_the_contract_holds_on_the_cuda_wheel_and_its_platform(tmp_path):
    machine = Machine(tmp_path, "H100", toolkit=None)
    machine.run("-c", "from vllm.platforms import current_platform; assert current_platform.is_cuda()")
    names = ("vllm_contract", "engine_settings", "step_checks", "holding", "starts")
    machine.run("-m", "pytest", *(f"tests/engine/test_{name}.py" for name in names))
