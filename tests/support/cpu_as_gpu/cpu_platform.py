from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    ray_device_key = "GPU"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        is_async = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = is_async

    @classmethod
    def get_device_communicator_cls(cls):
        return "tests.support.cpu_as_gpu.experts.Communicator"
