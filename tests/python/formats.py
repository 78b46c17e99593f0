"""Quantised checkpoints' formats: each one's config, and how it stores a matrix of weights.

A function returns the stored tensors, and the fp32 matrix that they stand for.
"""

from functools import partial

import torch

from support import DEVICE, E4M3, from_fp4, in_words, spread

GROUP = 64
STATIC_SCALE, STATIC_POINT = 1 / 32, 70  # they cut off many inputs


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


def _int8(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    codes = (weight / scales).round().clamp(-128, 127).to(torch.int8)
    return {"weight": codes, "weight_scale": scales}, codes * scales.float()


def _static_int8(weight):
    """One scale for the weights, so the parts of a fused layer differ."""
    scale = weight.abs().max()[None] / 127 * (1 + torch.rand(1))
    codes = (weight / scale).round().to(torch.int8)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor([STATIC_SCALE])}
    return stored | {"input_zero_point": torch.tensor([STATIC_POINT]).char()}, codes * scale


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
_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}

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
    "dynamic-w8a8": (
        _compressed(
            "int-quantized",
            _INT8 | {"strategy": "channel"},
            _INT8 | {"strategy": "token", "dynamic": True},
        ),
        _int8,
    ),
    "static-w8a8": (
        _compressed(
            "int-quantized",
            _INT8 | {"strategy": "tensor"},
            _INT8 | {"strategy": "tensor", "dynamic": False, "symmetric": False},
        ),
        _static_int8,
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


def _gptq_v2_with_8_bits_for_down(weight):
    """Only down_proj is as wide as that; see the override in its config."""
    n, k = weight.shape
    bits, size = (8, 128) if k == 384 else (4, GROUP)
    scales = (weight.std() * 5 / 2**bits * (1 + torch.rand(n, k // size))).half()
    zeros = torch.randint(-1, 2, scales.shape) + 2 ** (bits - 1)
    steps, centres = (t.float().repeat_interleave(size, 1) for t in (scales, zeros))
    codes = (weight / steps + centres).round().clamp(0, 2**bits - 1).long()
    words = [in_words(t.to(DEVICE), bits).cpu() for t in (codes, zeros.T)]
    return {"qweight": words[0].T, "qzeros": words[1], "scales": scales.T}, (
        codes - centres
    ) * steps


def _awq_gemv(weight):
    codes, scales, zeros, value = _integers(weight, False)
    scales, zeros = (torch.nn.functional.pad(t, (0, -t.shape[1] % 16)) for t in (scales, zeros))
    return {"qweight": _words(codes), "qzeros": _words(zeros), "scales": scales}, value


def _mxfp4(weight):
    codes = torch.randint(256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8)
    scales = torch.randint(121, 123, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
    value = from_fp4(codes.to(DEVICE)).cpu() * spread(2 ** (scales - 127.0), 1, 32, weight)
    return {"weight_packed": codes, "weight_scale": scales}, value.float()


def _mxfp8(weight):
    scales = torch.randint(117, 121, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
    steps = spread(2 ** (scales - 127.0), 1, 32, weight).float()
    codes = (weight / steps).clamp(-448, 448).to(E4M3)
    return {"weight": codes, "weight_scale": scales}, codes.float() * steps


def _modelopt_awq(weight):
    """Signed codes, of which a byte holds two rows; scales in fp32; and factors for the input."""
    codes, scales, _, value = _integers(weight, True)
    nibbles, factors = (
        ((codes - 8) & 15).to(torch.uint8),
        (0.5 + torch.rand(weight.shape[1])).half(),
    )
    stored = {"weight": nibbles[::2] | nibbles[1::2] << 4, "weight_scale": scales.float()}
    return stored | {"pre_quant_scale": factors}, value * factors


def _modelopt_blocks(weight):
    stored, value = _fp8(weight, "blocks", 128, 128)
    return {"weight": stored["weight"], "weight_scale": stored["blocks"][:, None, :, None]}, value


def _e8m0_blocks(weight):
    scales = 2.0 ** torch.randint(-10, -8, (-(-len(weight) // 128), weight.shape[1] // 128))
    steps = spread(scales, 128, 128, weight).float()
    codes = (weight / steps).clamp(-448, 448).to(E4M3)
    return {
        "weight": codes,
        "weight_scale_inv": scales.to(torch.float8_e8m0fnu),
    }, codes.float() * steps


# Those that only transformers is given.
OTHER_FORMATS = {
    "gptq-mixed": (
        _GPTQ
        | {
            "checkpoint_format": "gptq_v2",
            "sym": False,
            "dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 128}},
        },
        _gptq_v2_with_8_bits_for_down,
    ),
    "auto-round": (
        _GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"},
        partial(_gptq, shuffled=False),
    ),
    "awq-gemv": (FORMATS["awq"][0] | {"version": "GEMV"}, _awq_gemv),
    "compressed-int8": (_compressed("naive-quantized", _INT8 | {"strategy": "channel"}), _int8),
    "compressed-mxfp4": (
        _compressed("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32}),
        _mxfp4,
    ),
    "compressed-mx8": (_compressed("mxfp8-quantized", _E4M3 | {"group_size": 32}), _mxfp8),
    "modelopt-awq": (
        {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "group_size": GROUP},
        _modelopt_awq,
    ),
    "modelopt-blocks": ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, _modelopt_blocks),
    "fp8-e8m0": (FORMATS["fp8-block"][0] | {"scale_fmt": "ue8m0"}, _e8m0_blocks),
}


def round_input(weights, layer, inputs):
    """What a layer of that format does to its activations."""
    x = inputs[0]
    if "fp8" in weights:
        blocks = x.unflatten(-1, (-1, 128))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return ((blocks / scales).to(E4M3).float() * scales).flatten(-2)
    if "w8a8" not in weights:
        return x
    scale, point = STATIC_SCALE, STATIC_POINT
    if "dynamic" in weights:
        scale, point = x.abs().amax(-1, keepdim=True) / 127.5, 0
    return ((x / scale + point).round().clamp(-128, 127) - point) * scale


def tolerance_of(weights):
    """Of a log-probability. A value of 8 bits may round the other way than in the reference."""
    return 0.3 if any(name in (weights or "") for name in ("fp8", "w8a8")) else 0.02
