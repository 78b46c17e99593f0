from vllm.platforms.cuda import CudaPlatform

from cubinet.plugins.vllm.platform import OnCubinet


class Platform(OnCubinet, CudaPlatform):
    """vLLM's CUDA platform, with cubinet's kernels."""
