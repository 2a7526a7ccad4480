"""Carries a job's transfers and letters over Gloo, as the workers of a QueuedTransport.

Gloo's sends and receives cannot be polled, and a wait that times out closes all of the group's connections. So threads
wait for them without a limit, four for each peer, while the job keeps its own time.

Gloo does not tell how long a message was, and aborts the process if one overflows its buffer. So each transfer and
letter begins with a frame, which holds its length, its channel and its first bytes. The rest is a second message.
"""

import contextlib
import ctypes
import re
import struct
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from lockstep._files import runtime

if TYPE_CHECKING:
    from lockstep import _runtime

_TRANSFER_TAG, _REST_TAG, _LETTER_TAG, _UNUSED_TAG = range(4)
_HEAD = struct.Struct("<qq")  # a frame's length and channel
_INLINE_BYTES = 1 << 16  # how much of a transfer its frame holds
_GOODBYE = -1  # in place of a letter's length
_FOREVER = timedelta(days=3650)
# How long a worker that is not stuck may take to catch up, in seconds.
_GRACE = 1.0


class _Peer:
    """The connection with one other process."""

    def __init__(self, group: Any, queues: "_runtime.QueuedTransport", number: int, stopping: threading.Event) -> None:
        self._group, self._queues, self._number, self._stopping = group, queues, number, stopping
        self.released = threading.Event()  # once the peer has all that it needs from this process
        works = (self._write_letters, self._read_letters, self._write_transfers, self._read_transfers)
        self.threads = [self._start(work) for work in works]

    def abort(self) -> None:
        """Closes the group's connections, which ends the waits on them."""
        with contextlib.suppress(RuntimeError):
            self._receive(bytearray(1), _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                # The other workers may still be about to finish a last transfer, or to deliver the real cause.
                self._stopping.wait(_GRACE)
                self._queues.fail_on_connection(self._number, _reason(error))

        thread = threading.Thread(target=run, name=f"lockstep{work.__name__}_{self._number}", daemon=True)
        thread.start()
        return thread

    def _send(self, data: bytearray | memoryview, tag: int) -> Any:
        return self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._number, tag)

    def _receive(self, room: bytearray | memoryview, tag: int) -> Any:
        return self._group.recv([torch.frombuffer(room, dtype=torch.uint8)], self._number, tag)

    def _write_transfers(self) -> None:
        while (send := self._queues.take_send(self._number)) is not None:
            channel, data = send
            pending = [self._send(_frame(len(data), data[:_INLINE_BYTES], channel), _TRANSFER_TAG)]
            if len(data) > _INLINE_BYTES:
                pending.append(self._send(data[_INLINE_BYTES:], _REST_TAG))
            _wait(pending)
            self._queues.finish_send(self._number)

    def _read_transfers(self) -> None:
        frame = memoryview(bytearray(_HEAD.size + _INLINE_BYTES))
        while True:
            self._receive(frame, _TRANSFER_TAG).wait(_FOREVER)
            length, channel = _HEAD.unpack_from(frame)
            room = self._queues.begin_arrival(self._number, channel, length)
            room[:_INLINE_BYTES] = frame[_HEAD.size :][:length]
            if length > _INLINE_BYTES:
                self._receive(room[_INLINE_BYTES:], _REST_TAG).wait(_FOREVER)
            self._queues.finish_arrival(self._number)

    def _write_letters(self) -> None:
        while (letter := self._queues.take_letter(self._number)) is not None:
            self._send(_frame(len(letter), letter), _LETTER_TAG).wait(_FOREVER)
            self._queues.finish_letter(self._number)
        # The peer asks for this only once it has read the last letter, and so all that came before that.
        self._send(_frame(_GOODBYE, b""), _LETTER_TAG).wait(_FOREVER)
        self.released.set()

    def _read_letters(self) -> None:
        frame = bytearray(_HEAD.size + runtime().MAX_LETTER_BYTES)
        try:
            while True:
                self._receive(frame, _LETTER_TAG).wait(_FOREVER)
                if (length := _HEAD.unpack_from(frame)[0]) == _GOODBYE:
                    return
                self._queues.deliver(self._number, bytes(frame[_HEAD.size :][:length]))
        finally:
            self._queues.mark_ended(self._number)
            # The writer may never find out: Gloo does not end a send that was under way when the connection closed.
            self.released.set()


class Workers:
    """Serves `queues` until the job is closed."""

    def __init__(self, group: Any, queues: "_runtime.QueuedTransport") -> None:
        # Freeing a group waits for its threads, which a forked child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        self._stopping = threading.Event()
        others = [number for number in range(group.size()) if number != group.rank()]
        self._peers = [_Peer(group, queues, number, self._stopping) for number in others]

    def stop(self, timeout: float) -> None:
        """After the job is closed. Waits for up to `timeout` seconds until all that was sent has arrived.

        A thread that came back from Gloo while Python shuts down would abort the process, so none may be left waiting.
        """
        self._stopping.set()
        _wait_for_all((peer.released.wait for peer in self._peers), timeout)
        for peer in self._peers:
            peer.abort()
        _wait_for_all((thread.join for peer in self._peers for thread in peer.threads), _GRACE)


def _frame(length: int, start: bytes | memoryview, channel: int = 0) -> bytearray:
    frame = bytearray(_HEAD.pack(length, channel))
    frame += start
    return frame


def _wait(works: Iterable[Any]) -> None:
    for work in works:
        work.wait(_FOREVER)


def _wait_for_all(waits: Iterable[Callable[[float], object]], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for wait in waits:
        wait(max(0.0, deadline - time.monotonic()))


def _reason(error: Exception) -> str:
    """The first sentence, without the place in Gloo's source."""
    return re.sub(r"^\[.*?\] ", "", str(error)).partition(". ")[0] or type(error).__name__
