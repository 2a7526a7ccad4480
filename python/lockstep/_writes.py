"""Notices writes to the model's tensors, of which a trainer has copies.

PyTorch counts most writes in a tensor's version, but not those through `.data` or NumPy. So the bytes are watched too:
the first few of each tensor at every step, and all the others in turn.
"""

import ctypes
import time
import zlib
from collections.abc import Iterator

from torch import Tensor

from lockstep._aliases import bytes_spanned, memory_of

_HEAD_BYTES = 256
_BLOCK_BYTES = 32768
# Beyond one block a step, comparing blocks may take this share of the time.
_TIME_SHARE = 0.005
_LONGEST_TURN_SECONDS = 0.1


class WriteWatch:
    """For one tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.accept()

    def accept(self) -> None:
        """Takes the tensor as it is now."""
        tensor = self.tensor
        self._counted = not tensor.is_inference()
        self._length = len(bytes_spanned(tensor)) if tensor.is_cpu and memory_of(tensor) else 0
        self._address = tensor.data_ptr()
        self._version = self._counted and tensor._version
        self._head = self._read(0, _HEAD_BYTES)
        self._checksums = [zlib.crc32(self._read(at, _BLOCK_BYTES)) for at in range(0, self._length, _BLOCK_BYTES)]
        self._differs = False

    def written(self) -> bool:
        return self._differs or self._replaced() or self._read(0, _HEAD_BYTES) != self._head

    def is_prompt(self) -> bool:
        """Whether the write that it has found is sure to be of this very step."""
        return self._replaced() or self._length <= _HEAD_BYTES

    def compare_blocks(self) -> Iterator[int]:
        """Compares one block each time that it is advanced, and yields its length."""
        number = 0
        while number < len(self._checksums) and not self._replaced():
            block = self._read(number * _BLOCK_BYTES, _BLOCK_BYTES)
            self._differs |= zlib.crc32(block) != self._checksums[number]
            number += 1
            yield len(block)

    def _replaced(self) -> bool:
        return (self._counted and self.tensor._version) != self._version or self.tensor.data_ptr() != self._address

    def _read(self, start: int, most: int) -> bytes:
        return ctypes.string_at(self._address + start, min(most, self._length - start))


class WriteWatches:
    """For all the tensors of some models."""

    def __init__(self) -> None:
        self._watches: list[WriteWatch] = []
        self._blocks: Iterator[int] = iter(())
        self._last_turn = time.perf_counter()

    def add(self, tensor: Tensor) -> None:
        self._watches.append(WriteWatch(tensor))

    def remove(self, tensor: Tensor) -> None:
        self._watches = [watch for watch in self._watches if watch.tensor is not tensor]

    def written(self) -> list[WriteWatch]:
        began = time.perf_counter()
        deadline = began + min(_TIME_SHARE * (began - self._last_turn), _LONGEST_TURN_SECONDS)
        if not self._compare_until(deadline, at_least=_BLOCK_BYTES):
            self._blocks = (length for watch in self._watches for length in watch.compare_blocks())
            self._compare_until(deadline, at_least=_BLOCK_BYTES)
        self._last_turn = time.perf_counter()
        return [watch for watch in self._watches if watch.written()]

    def _compare_until(self, deadline: float, at_least: int) -> bool:
        """False if the blocks ran out."""
        for length in self._blocks:
            at_least -= length
            if at_least < 0 and time.perf_counter() >= deadline:
                return True
        return False
