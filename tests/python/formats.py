"""Quantised checkpoints' formats: each one's config, and how it stores a matrix of weights.

A function returns the stored tensors, and the fp32 matrix that they stand for.
"""

from functools import partial

import torch

from support import DEVICE, E4M3, from_fp4, in_words, spread

GROUP = 64


def _integers(weight, symmetric, order=None):
    """Unsigned 4-bit codes [n, k], with scales and zero points [n, groups]."""
    n, k = weight.shape
    groups = torch.arange(k) // GROUP if order is None else order
    scales = (weight.std() * (0.3 + 0.1 * torch.rand(n, k // GROUP))).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(7, 10, scales.shape)
    steps, centres = scales.float()[:, groups], zeros[:, groups]
    codes = (weight / steps + centres).round().clamp(0, 15).long()
    return codes, scales, zeros, (codes - centres) * steps


def _words(codes, order=None):
    return in_words(codes.to(DEVICE), 4, order).cpu()


def _gptq(weight, shuffled):
    k = weight.shape[1]
    generator = torch.Generator().manual_seed(0)  # layers with one input have one order
    order = (torch.randperm(k, generator=generator) if shuffled else torch.arange(k)) // GROUP
    codes, scales, zeros, value = _integers(weight, True, order)
    stored = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T}
    return stored | {"g_idx": order.int()}, value


def _awq(weight):
    codes, scales, zeros, value = _integers(weight, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": _words(codes.T, order),
        "qzeros": _words(zeros.T, order),
        "scales": scales.T,
    }, value


def _packed_integers(weight):
    codes, scales, zeros, value = _integers(weight, False)
    return {
        "weight_packed": _words(codes),
        "weight_scale": scales,
        "weight_zero_point": _words(zeros.T).T,
        "weight_shape": torch.tensor(weight.shape),
    }, value


def _fp8(weight, name, rows, columns):
    n, k = weight.shape
    rows, columns = rows or n, columns or k
    scales = weight.abs().max() / 448 * (1 + torch.rand(-(-n // rows), -(-k // columns)))
    steps = spread(scales, rows, columns, weight).float()
    codes = (weight / steps).to(E4M3)
    return {
        "weight": codes,
        name: scales.squeeze() if rows == n and name == "weight_scale" else scales,
    }, codes.float() * steps


def _nvfp4(weight, is_modelopt):
    """Each matrix has another global scale, so the parts of a fused layer differ."""
    n, k = weight.shape
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    scales = (64 + 64 * torch.rand(n, k // 16)).to(E4M3)
    factor = weight.std() / 300 * (0.7 + 0.6 * torch.rand(()))
    value = (from_fp4(codes.to(DEVICE)).cpu() * spread(scales, 1, 16, weight) * factor).float()
    if is_modelopt:
        stored = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    else:
        stored = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
    return stored | {"weight_scale": scales}, value


def _compressed(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_E4M3 = {"type": "float", "num_bits": 8, "symmetric": True}

FORMATS = {
    "gptq": (_GPTQ | {"desc_act": False}, partial(_gptq, shuffled=False)),
    "gptq-act-order": (_GPTQ | {"desc_act": True}, partial(_gptq, shuffled=True)),
    "awq": (
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": GROUP,
            "zero_point": True,
            "version": "gemm",
        },
        _awq,
    ),
    "compressed-int4": (
        _compressed(
            "pack-quantized",
            {
                "type": "int",
                "num_bits": 4,
                "symmetric": False,
                "strategy": "group",
                "group_size": GROUP,
            },
        ),
        _packed_integers,
    ),
    "compressed-fp8": (
        _compressed(
            "float-quantized",
            _E4M3 | {"strategy": "channel"},
            _E4M3 | {"strategy": "token", "dynamic": True},
        ),
        partial(_fp8, name="weight_scale", rows=1, columns=0),
    ),
    "compressed-nvfp4": (
        _compressed(
            "nvfp4-pack-quantized",
            {
                "type": "float",
                "num_bits": 4,
                "symmetric": True,
                "strategy": "tensor_group",
                "group_size": 16,
            },
        ),
        partial(_nvfp4, is_modelopt=False),
    ),
    "fp8-tensor": (_FP8, partial(_fp8, name="weight_scale", rows=0, columns=0)),
    "fp8-block": (
        _FP8 | {"weight_block_size": [128, 128]},
        partial(_fp8, name="weight_scale_inv", rows=128, columns=128),
    ),
    "modelopt-nvfp4": (
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": ["lm_head"],
        },
        partial(_nvfp4, is_modelopt=True),
    ),
}


def round_input(layer, inputs):
    """What FP8 layers do to their activations: e4m3, with a scale for each 128 channels."""
    blocks = inputs[0].unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((blocks / scales).to(E4M3).float() * scales).flatten(-2)


def tolerance_of(weights):
    """Of a log-probability. A value of e4m3 may round the other way than in the reference."""
    return 0.3 if "fp8" in (weights or "") else 0.02
