"""All that the operators ask of torch.cuda."""

import torch

DEVICE_TYPE = "cuda"

# The public forms of these take microseconds, so they serve only where the private ones are gone.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)
is_capturing = getattr(
    torch._C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
on_device = torch.cuda.device


def start_context() -> None:
    """Makes the current device's context current in this thread, which torch may not have done."""
    torch.cuda.synchronize()
