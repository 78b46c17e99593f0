"""The operators as the plug-ins call them: each may start under the engine's previous kernel."""

from functools import partial

from cubinet import ops

attention = partial(ops.attention, dependent_launch=True)
cache_write = partial(ops.cache_write, dependent_launch=True)
gemm = partial(ops.gemm, dependent_launch=True)
merge = partial(ops.merge, dependent_launch=True)
select_keys = partial(ops.select_keys, dependent_launch=True)
write_rows = partial(ops.write_rows, dependent_launch=True)
