"""A fork cannot use CUDA if its parent has started it, so a standby must only import."""

from tests.cuda.machines import Machine

IMPORT_AHEAD = "from deployments.standby.vllm_imports import import_ahead; print('Hindrance:', import_ahead())"


def test_a_standbys_imports_leave_the_driver_alone(tmp_path):
    machine = Machine(tmp_path, "H100", toolkit=None)
    called = tmp_path / "called"
    assert "Hindrance: None" in machine.run("-c", IMPORT_AHEAD, DRIVER_CALLED=str(called))
    assert not called.exists()

    machine.run("-c", "import torch; torch._C._cuda_getDeviceCount()", DRIVER_CALLED=str(called))
    assert called.exists()
