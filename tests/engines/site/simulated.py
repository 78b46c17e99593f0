def vllm_platform():
    return "simulated_vllm.Simulated"


def sglang_platform():
    return "simulated_sglang.Simulated"
