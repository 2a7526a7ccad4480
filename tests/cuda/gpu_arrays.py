"""Arrays in the doubles' device memory, as DLPack capsules. They stand in for PyTorch's CUDA tensors."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint64, c_void_p, py_object

from torch import Tensor
from torch.utils import dlpack

_DLPACK_CUDA = 2
_NON_BLOCKING = 1
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Place(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32))


def _call(function: str, *arguments: object) -> None:
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments) == 0, function


def _upload(tensor: Tensor, address: c_uint64) -> None:
    pinned, stream, size = c_void_p(), c_void_p(), c_size_t(tensor.nbytes)
    _call("cuMemHostAlloc", byref(pinned), size, 0)
    ctypes.memmove(pinned, tensor.data_ptr(), tensor.nbytes)
    _call("cuStreamCreateWithPriority", byref(stream), _NON_BLOCKING, 0)
    _call("cuMemcpyHtoDAsync_v2", address, pinned, size, stream)
    _call("cuStreamSynchronize", stream)
    _call("cuStreamDestroy_v2", stream)
    _call("cuMemFreeHost", pinned)


@contextlib.contextmanager
def on_gpu(tensor: Tensor, gpu: int) -> Iterator[object]:
    """A capsule of a copy of a contiguous tensor. The block must leave the GPU's context current."""
    context, current, address = c_void_p(), c_void_p(), c_uint64()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", byref(context), gpu)
    _call("cuCtxSetCurrent", context)
    _call("cuMemAlloc_v2", byref(address), c_size_t(tensor.nbytes))
    _upload(tensor, address)
    # PyTorch describes the shape and the type, and only the place is changed.
    capsule = dlpack.to_dlpack(tensor)  # type: ignore[attr-defined]
    place = _Place.from_address(_pointer_in(capsule, b"dltensor"))
    place.data, place.device_type, place.device_id = address.value, _DLPACK_CUDA, gpu
    try:
        yield capsule
    finally:
        _call("cuCtxGetCurrent", byref(current))
        assert current.value == context.value
        _call("cuMemFree_v2", address)
        _call("cuDevicePrimaryCtxRelease_v2", gpu)
