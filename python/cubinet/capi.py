"""The C interface through ctypes. Names are those of the headers, less CUBINET_."""

import ctypes
from pathlib import Path
from typing import Any

LIBRARY_PATH = str(Path(__file__).parent / "lib" / "libcubinet.so.0")

OK, INVALID_ARGUMENT, UNSUPPORTED, UNSUPPORTED_DEVICE, WORKSPACE_TOO_SMALL = range(5)
NO_DRIVER, DRIVER_ERROR, BAD_IMAGE, OUT_OF_MEMORY = range(5, 9)
FP16, BF16, INT8, E4M3, INT4, NVFP4, MXFP4 = range(1, 8)
MAX_LAUNCHES = 8

ATTENTION_CAUSAL, ATTENTION_LSE_BASE2, ATTENTION_PORTABLE = 1, 2, 4
ATTENTION_BATCH_INVARIANT, ATTENTION_LATENT, ATTENTION_CLEAR_PADDING = 8, 16, 32
SCALE_PER_TENSOR, SCALE_PER_HEAD, SCALE_PER_CHANNEL, SCALE_PER_TOKEN = range(4)
CACHE_WRITE_INT32_INPUT, CACHE_WRITE_NEOX = 1, 2
CACHE_WRITE_NORM_AFTER_ROPE, CACHE_WRITE_LATENT, CACHE_WRITE_CLEAR_PADDING = 4, 8, 16
MERGE_LSE_BASE2, MERGE_MAX_PARTS = 1, 16

GEMM_PORTABLE, GEMM_ROW_SCALES, GEMM_GLOBAL_DIVIDES = 1, 2, 4
ACTIVATION_NONE, ACTIVATION_RELU, ACTIVATION_GELU_TANH = range(3)
SCALE_LAYOUT_LINEAR, SCALE_LAYOUT_8X4, SCALE_LAYOUT_128X4 = range(3)
PACK_FP32_SCALES, PACK_GLOBAL_DIVIDES = 1, 2
LAYOUT_PLAIN, LAYOUT_GPTQ, LAYOUT_GPTQ_V2, LAYOUT_AWQ, LAYOUT_COMPRESSED_TENSORS = range(5)
QUANTIZE_POWERS_OF_TWO, QUANTIZE_GLOBAL_DIVIDES = 1, 2

_I32, _U32, _I64, _U64 = ctypes.c_int32, ctypes.c_uint32, ctypes.c_int64, ctypes.c_uint64
_FLOAT, _POINTER, _TEXT = ctypes.c_float, ctypes.c_void_p, ctypes.c_char_p


def _struct(name: str, *runs: tuple[Any, str]) -> Any:
    """Each run is a type and the fields that have it. Without a __dict__, a misspelling raises."""
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


Device = _struct(
    "cubinet_device",
    (_U32, "size"),
    (_I32, "sm sm_count shared_bytes_per_block shared_bytes_per_sm"),
    (ctypes.c_char * 108, "name"),
)
Launch = _struct(
    "cubinet_launch", (_I32, "kernel"), (_U32 * 3, "grid"), (_U32, "threads shared_bytes cluster")
)
Plan = _struct(
    "cubinet_plan",
    (_U32, "size"),
    (_I32, "launch_count main_launch unused"),
    (_U64, "workspace_bytes"),
    (Launch * MAX_LAUNCHES, "launches"),
)
Cache = _struct(
    "cubinet_cache",
    (_POINTER, "data"),
    (_I64, "page_stride token_stride head_stride"),
    (_POINTER, "page_table scales zero_points"),
    (_I64, "scale_page_stride scale_token_stride scale_head_stride scale_mode"),
)
AttentionArgs = _struct(
    "cubinet_attention_args",
    (_U32, "size flags"),
    (_I32, "dtype kv_dtype out_dtype batch q_heads kv_heads head_dim head_dim_v"),
    (_I32, "max_q_len max_kv_len page_size page_count"),
    (_POINTER, "q"),
    (_I64, "q_token_stride q_head_stride"),
    (_POINTER, "out"),
    (_I64, "out_token_stride out_head_stride"),
    (_POINTER, "lse"),
    (_I64, "lse_token_stride lse_head_stride"),
    (Cache, "k v"),
    (_POINTER, "kv_lens"),
    (_I64, "page_table_stride"),
    (_POINTER, "workspace"),
    (_U64, "workspace_bytes"),
    (_TEXT, "kernel_name"),
    (_I32, "sm_budget"),
    (_FLOAT, "softmax_scale"),
    (_POINTER, "page_table_rows page_table_offsets kv_offsets"),
    (_I64, "page_table_size"),
    (_POINTER, "first_positions first_keys alibi_slopes sinks"),
    (_I32, "window chunk"),
    (_FLOAT, "soft_cap out_scale"),
    (_POINTER, "out_shift out_smooth"),
    (_FLOAT, "out_min out_max"),
    (_POINTER, "q_offsets"),
    (_I64, "q_count"),
    (_POINTER, "tree_mask"),
    (_I64, "tree_mask_stride kv_capacity"),
)
Projection = _struct(
    "cubinet_projection",
    (_POINTER, "data"),
    (_I64, "token_stride head_stride"),
    (_POINTER, "scales bias norm_weights"),
)
CacheWriteArgs = _struct(
    "cubinet_cache_write_args",
    (_U32, "size flags"),
    (_I32, "dtype kv_dtype q_heads kv_heads head_dim head_dim_v page_size page_count"),
    (_I64, "q_count"),
    (Projection, "new_q new_k new_v"),
    (_POINTER, "q"),
    (_I64, "q_token_stride q_head_stride"),
    (Cache, "k v"),
    (_POINTER, "slots kv_lens q_offsets page_table_rows page_table_offsets kv_offsets"),
    (_I64, "page_table_stride page_table_size"),
    (_I32, "batch max_q_len max_kv_len rope_dim"),
    (_POINTER, "positions rope_cos rope_sin"),
    (_I64, "rope_table_stride"),
    (_I32, "rope_table_rows"),
    (_FLOAT, "rope_theta rope_scale norm_epsilon"),
    (_TEXT, "kernel_name"),
    (_I64, "kv_capacity"),
)
Partial = _struct(
    "cubinet_partial",
    (_POINTER, "out"),
    (_I64, "out_token_stride out_head_stride"),
    (_POINTER, "lse"),
    (_I64, "lse_token_stride lse_head_stride"),
)
MergeArgs = _struct(
    "cubinet_merge_args",
    (_U32, "size flags"),
    (_I32, "dtype part_count q_heads head_dim"),
    (_I64, "q_count"),
    (ctypes.POINTER(Partial), "parts"),
    (Partial, "result"),
    (_TEXT, "kernel_name"),
)
BlockScales = _struct("cubinet_block_scales", (_POINTER, "data"), (_I64, "row_stride k_stride"))
GemmArgs = _struct(
    "cubinet_gemm_args",
    (_U32, "size flags"),
    (_I32, "dtype x_dtype w_dtype m n k"),
    (_POINTER, "x"),
    (_I64, "x_stride"),
    (_POINTER, "y"),
    (_I64, "y_stride"),
    (_POINTER, "w"),
    (_I64, "w_stride"),
    (_U64, "w_packing"),
    (_POINTER, "bias input_scales"),
    (_FLOAT, "alpha"),
    (_I32, "activation"),
    (BlockScales, "w_scales x_scales"),
    (_POINTER, "x_nvfp4_scales x_global_scale"),
    (_I32, "x_scale_layout k_parts"),
    (_POINTER, "workspace"),
    (_U64, "workspace_bytes"),
    (_TEXT, "kernel_name"),
    (_I32, "sm_budget unused"),
)
PackArgs = _struct(
    "cubinet_pack_args",
    (_U32, "size flags"),
    (_I32, "dtype w_dtype layout n k group_size scale_dtype scale_layout"),
    (_POINTER, "codes scales zeros group_index global_scale packed"),
    (_U64, "packed_bytes"),
    (_TEXT, "kernel_name"),
)
QuantizeArgs = _struct(
    "cubinet_quantize_args",
    (_U32, "size flags"),
    (_I32, "dtype out_dtype m k"),
    (_POINTER, "x"),
    (_I64, "x_stride"),
    (_POINTER, "out"),
    (_I64, "out_stride"),
    (BlockScales, "scales"),
    (_POINTER, "nvfp4_scales global_scale"),
    (_I32, "scale_layout unused"),
    (_TEXT, "kernel_name"),
)

library = ctypes.CDLL(LIBRARY_PATH)
library.cubinet_version.restype = library.cubinet_last_error.restype = _TEXT
library.cubinet_device_query.argtypes = [_I32, _POINTER]
library.cubinet_device_model.argtypes = [_I32, _POINTER]
library.cubinet_preload.argtypes = [_TEXT, _POINTER]
library.cubinet_pack_query.argtypes = [_POINTER] * 3
for _op in ("attention", "cache_write", "merge", "gemm", "pack", "quantize"):
    getattr(library, f"cubinet_{_op}").argtypes = [_POINTER] * 2
    getattr(library, f"cubinet_{_op}_match").argtypes = [_POINTER] * 3
for _op in ("attention", "gemm"):
    getattr(library, f"cubinet_{_op}_validate").argtypes = [_POINTER] * 2
    getattr(library, f"cubinet_{_op}_workspace").argtypes = [_POINTER] * 3


class Error(RuntimeError):
    """The library refused a call, or the driver failed. `status` is one of the constants above."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


def check(status: int) -> None:
    if status != OK:
        raise Error(status, library.cubinet_last_error().decode(errors="replace"))


def sized(struct: Any, **fields: object) -> Any:
    """A zeroed struct with its size, and these fields, set."""
    return struct(size=ctypes.sizeof(struct), **fields)
