"""The workers that carry transfers over Gloo, with two threads in place of processes and a double of the queues."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from lockstep._gloo import _INLINE_BYTES, Workers


class Queues:
    def __init__(self):
        self.transfers, self.letters, self.events = queue.Queue(), queue.Queue(), queue.Queue()

    def take_transfers(self, peer):
        return self.transfers.get()

    def take_letter(self, peer):
        return self.letters.get()

    def __getattr__(self, name):
        return lambda *_: self.events.put(name)


@pytest.fixture
def sides(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, sides = dist.HashStore(), [Queues(), Queues()]
    with ThreadPoolExecutor(2) as pool:
        groups = pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60)), range(2))
        workers = [Workers(group, side) for group, side in zip(groups, sides, strict=True)]
    yield sides
    for side, worker in zip(sides, workers, strict=True):
        side.transfers.put(None)
        side.letters.put(None)
        worker.stop(60)


def test_transfers_of_any_length_arrive_in_order(sides):
    lengths = 0, 1, _INLINE_BYTES - 1, _INLINE_BYTES, _INLINE_BYTES + 1, 5_000_000, 3
    sent = [[memoryview(bytearray(random.randbytes(length))) for length in lengths] for _ in sides]
    rooms = [[memoryview(bytearray(length)) for length in lengths] for _ in sides]
    for side, *transfers in zip(sides, sent, rooms, strict=True):
        side.transfers.put(transfers)
    assert [side.events.get(timeout=60) for side in sides] == ["finish_transfers"] * 2
    assert rooms == sent[::-1]


@pytest.mark.parametrize("length", [7, 9, 3 * _INLINE_BYTES])
def test_a_transfer_of_another_length_fails(sides, length):
    sides[0].transfers.put(([memoryview(bytearray(length))], []))
    sides[1].transfers.put(([], [memoryview(bytearray(8))]))
    assert sides[1].events.get(timeout=60) == "fail_on_size"
