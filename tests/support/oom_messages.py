"""Out-of-memory messages in each of PyTorch's formats, with figures of our own."""

from gpu_catalog import GIB, MIB

FIGURES = ("requested_bytes", "capacity_bytes", "free_bytes", "allocated_bytes", "reserved_bytes")
_HINT = (
    " If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid"
    " fragmentation."
)


def printed(size_bytes):
    if size_bytes <= 1024:
        return f"{size_bytes:.0f} bytes"
    unit, name = next(pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (1024, "KiB")) if size_bytes > pair[0])
    return f"{size_bytes / unit:.2f} {name}"


def torch_1_0(requested, capacity, free, allocated, reserved):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {printed(requested)} (GPU 0; {printed(capacity)} total "
        f"capacity; {printed(allocated)} already allocated; {printed(free)} free; "
        f"{printed(reserved - allocated)} cached)"
    )


def torch_1_4(requested, capacity, free, allocated, reserved, backend="CUDA", allowed=None):
    return (
        f"RuntimeError: {backend} out of memory. Tried to allocate {printed(requested)} (GPU 1; {printed(capacity)} "
        f"total capacity; {printed(allocated)} already allocated; {printed(free)} free; "
        + (f"{printed(allowed)} allowed; " if allowed else "")
        + f"{printed(reserved)} reserved in total by PyTorch)"
    )


def torch_2_1(requested, capacity, free, allocated, reserved, processes="", gpu=0):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {printed(requested)}. GPU {gpu} has a total "
        f"capacity of {printed(capacity)} of which {printed(free)} is free. {processes}Of the allocated memory "
        f"{printed(allocated)} is allocated by PyTorch, and {printed(reserved - allocated)} is reserved by PyTorch but "
        f"unallocated.{_HINT}"
    )


FORMATS = (torch_1_0, torch_1_4, torch_2_1)
FULL_V100 = (392 * MIB, 15.77 * GIB, 101 * MIB, 14.9 * GIB, 15.04 * GIB)
