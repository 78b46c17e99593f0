"""The step of main.c through the wheel, with nothing but the standard library."""

import ctypes
import importlib.util
import struct

import cubinet
from cubinet import capi

assert importlib.util.find_spec("torch") is None
assert cubinet.match("attention")["kernel"]["name"] in {r["name"] for r in cubinet.list_kernels()}

driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert driver.cuCtxSetCurrent(context) == 0


def to_device(data):
    address, size = ctypes.c_void_p(), ctypes.c_size_t(len(data))
    assert driver.cuMemAlloc_v2(ctypes.byref(address), size) == 0
    assert driver.cuMemcpyHtoD_v2(address, data, size) == 0
    return address.value


args = capi.sized(capi.AttentionArgs, dtype=capi.FP16, batch=1, q_heads=1, kv_heads=1, head_dim=128)
args.q, args.out = to_device(bytes(256)), to_device(bytes(256))
args.k.data = args.v.data = to_device(b"".join(struct.pack("e", v) * 128 for v in (1, 2, 6)))
args.kv_lens, args.max_kv_len = to_device(struct.pack("i", 3)), 3
args.workspace, args.workspace_bytes = to_device(bytes(1 << 20)), 1 << 20
capi.check(capi.library.cubinet_attention(ctypes.byref(args), None))
out = ctypes.create_string_buffer(256)
assert driver.cuMemcpyDtoH_v2(out, ctypes.c_void_p(args.out), ctypes.c_size_t(256)) == 0
assert struct.unpack("128e", out.raw) == (3,) * 128
