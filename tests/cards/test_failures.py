import pytest

from memplan.cards.failures import Failure, classify

NO_ENGINE = "RuntimeError: GET was unable to find an engine to execute this computation"


@pytest.mark.parametrize(
    ("message", "failure"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 98.00 MiB.", Failure.OUT_OF_MEMORY),
        ("RuntimeError: HIP out of memory. Tried to allocate 98.00 MiB", Failure.OUT_OF_MEMORY),
        ("AcceleratorError: CUDA error: out of memory", Failure.OUT_OF_MEMORY),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", Failure.OUT_OF_MEMORY),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", Failure.OUT_OF_MEMORY),
        ("RuntimeError: HIPBLAS_STATUS_ALLOC_FAILED", Failure.OUT_OF_MEMORY),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", Failure.HOST_MEMORY),
        ("MemoryError", Failure.HOST_MEMORY),
        ("RuntimeError: input tensor must fit into 32-bit index math", Failure.SIZE_LIMIT),
        ("RuntimeError: Expected canUse32BitIndexMath(input) to be true", Failure.SIZE_LIMIT),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied", Failure.OTHER),
        ("AcceleratorError: CUDA error: device-side assert triggered", Failure.OTHER),
        ("ValueError: the replay buffer is out of memory slots", Failure.OTHER),
    ],
)
def test_clear_messages_need_no_other_evidence(message, failure):
    assert classify(message) is classify(message, free_bytes=0, refused_allocations=3) is failure


@pytest.mark.parametrize(
    "message", [NO_ENGINE, "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "miopenStatusUnknownError"]
)
def test_a_vague_library_error_is_an_oom_only_on_a_full_card(message):
    assert classify(message, free_bytes=2**34) is classify(message) is Failure.OTHER
    assert classify(message, free_bytes=2**20) is Failure.OUT_OF_MEMORY
    assert classify(message, free_bytes=2**34, refused_allocations=1) is Failure.OUT_OF_MEMORY
