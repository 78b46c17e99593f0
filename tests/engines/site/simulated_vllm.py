"""A platform on which vLLM runs its GPU code on CPU tensors, with Triton's interpreter."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from cubinet.plugins.vllm.platform import OnCubinet


class Cpu(CpuPlatform):
    _enum = PlatformEnum.OOT
    device_control_env_var = "UNUSED_VISIBLE_DEVICES"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "simulated_vllm_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []


class Simulated(OnCubinet, Cpu):
    pass
