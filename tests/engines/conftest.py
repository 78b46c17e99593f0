import os
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "python"))

os.environ |= {
    "CUBINET_PLUGIN": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
if os.environ.get("CUBINET_SIMULATOR"):
    sys.path.append(str(HERE / "site"))
    os.environ |= {
        "CUBINET_SIM_GPUS": "90/4",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(HERE / "site")]),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a process that has started a driver cannot fork
        "TRITON_INTERPRET": "1",
        "VLLM_KIMI_K3_GEMM_AR": "0",  # it would import CUTLASS
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }
