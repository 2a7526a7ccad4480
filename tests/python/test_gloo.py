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
        self.sends, self.letters, self.arrived = queue.Queue(), queue.Queue(), queue.Queue()

    def take_send(self, peer):
        return self.sends.get()

    def begin_arrival(self, peer, channel, length):
        self.arriving = channel, memoryview(bytearray(length))
        return self.arriving[1]

    def finish_arrival(self, peer):
        self.arrived.put(self.arriving)

    def take_letter(self, peer):
        return self.letters.get()

    def __getattr__(self, name):
        return lambda *_: None


@pytest.fixture
def sides(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, sides = dist.HashStore(), [Queues(), Queues()]
    with ThreadPoolExecutor(2) as pool:
        groups = pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60)), range(2))
        workers = [Workers(group, side) for group, side in zip(groups, sides, strict=True)]
    yield sides
    for side, worker in zip(sides, workers, strict=True):
        side.sends.put(None)
        side.letters.put(None)
        worker.stop(60)


def test_transfers_of_any_length_arrive_in_order_with_their_channels(sides):
    lengths = 0, 1, _INLINE_BYTES - 1, _INLINE_BYTES, _INLINE_BYTES + 1, 5_000_000, 3
    draw = random.Random(0).randbytes
    sent = [[(length % 5, memoryview(bytearray(draw(length)))) for length in lengths] for _ in sides]
    for side, transfers in zip(sides, sent, strict=True):
        for transfer in transfers:
            side.sends.put(transfer)
    assert [[side.arrived.get(timeout=60) for _ in lengths] for side in sides] == sent[::-1]
