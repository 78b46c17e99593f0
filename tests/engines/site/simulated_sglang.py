"""A platform on which SGLang runs on CPU tensors, with Triton's interpreter."""

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import DeviceCapability, PlatformEnum


class Simulated(CpuSRTPlatform):
    _enum = PlatformEnum.OOT

    def get_device_capability(self, device_id=0):
        return DeviceCapability(9, 0)

    def support_mamba_cache_extra_buffer(self):
        return True


def stand_in_for_a_gpu():
    """Layers ask for the capability when they are made, though cubinet then takes over."""
    import torch
    from sglang.srt.layers import quantization
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.layers.rotary_embedding import factory

    # transformers asks this. It would start the driver in a process that still has to fork.
    torch.cuda.is_current_stream_capturing = lambda: False
    marlin_utils._check_marlin_supported = lambda *any, **named: (True, None)
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    torch.cuda.get_device_capability = lambda *any: (9, 0)
    torch.Tensor.pin_memory = lambda tensor, *any: tensor
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:8])
