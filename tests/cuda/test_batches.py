"""The package's steps on batches that lie on simulated GPUs.

Each scenario has a process of its own, since the doubles must be on the library path from its start.
"""

import contextlib
import copy
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import Tensor, nn

import lockstep
from lockstep import _native, _state_store
from tests.cuda.gpu_arrays import on_gpu
from tests.harness import LOCKSTEP

STEPS, ROWS, TIMES, WIDTH = 3, 8, 5, 4


class Sequences(nn.Module):
    """The rows of `x` lie along its second axis, and `scale` has none."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
        return (self.layer(x * scale).sum(0)[:, 0] - y).square().mean()


def batch(rows: int) -> tuple[Tensor, ...]:
    return torch.randn(TIMES, rows, WIDTH), torch.randn(rows), torch.rand(WIDTH)


@contextlib.contextmanager
def batches_on(gpu: int, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Gives the runtime each batch on that GPU, until the block ends."""
    with contextlib.ExitStack() as stack:

        def capsules(tensors: Mapping[str, Tensor], on_gpus: bool) -> dict[str, object]:
            assert on_gpus
            return {name: stack.enter_context(on_gpu(x.to(dtype), gpu)) for name, x in tensors.items()}

        stack.enter_context(mock.patch.object(_state_store, "batch_capsules", capsules))
        yield


def train(place: str) -> None:
    """The place is "host", a GPU's number, or "float64" for tensors on GPU 0 that must be converted."""
    torch.manual_seed(0)
    model = Sequences()
    eager = copy.deepcopy(model)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.01)
    trainer = lockstep.compile(
        model, batch(ROWS), lr=0.01, devices="cuda:0,cuda:1", split=[1, 3], batch_axis={"x": 1, "scale": None}
    )
    for _ in range(STEPS):
        data = batch(ROWS)
        with contextlib.ExitStack() as stack:
            if place != "host":
                stack.enter_context(batches_on(0, torch.float64) if place == "float64" else batches_on(int(place)))
            loss = trainer.step(data)
        optimizer.zero_grad()
        expected = eager(*data)
        expected.backward()
        optimizer.step()
        assert float(loss) == pytest.approx(expected.item(), rel=1e-4)

    with (
        on_gpu(torch.zeros(1), 0) as bias,
        mock.patch.object(_native, "capsules", lambda _: {"bias": bias}),
        pytest.raises(lockstep.Error, match="'bias': it must be in the host's memory"),
    ):
        trainer.load_state_dict(eager.state_dict())


def counts_of(folder: Path, place: str, peers: bool = True) -> dict[str, int]:
    """Trains in a new process, and returns what the doubles counted."""
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        environment = os.environ | {
            "LOCKSTEP_COMPILER": str(LOCKSTEP),
            "LOCKSTEP_SIMULATED_KERNELS": str(folder),
            "LOCKSTEP_DOUBLES_REPORT": short,
            "LOCKSTEP_DOUBLES_PEERS": str(int(peers)),
            "LD_LIBRARY_PATH": str(Path("tests/cuda/doubles").absolute()),
            "TMPDIR": short,
        }
        done = subprocess.run([sys.executable, __file__, place], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        (report,) = Path(short).glob("*.json")
        counts: dict[str, int] = json.loads(report.read_text())
        return counts


@pytest.fixture(scope="module")
def kernels(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="module")
def from_host(kernels: Path) -> dict[str, int]:
    return counts_of(kernels, "host")


@pytest.mark.parametrize(("gpu", "peers", "other_ranks"), [(1, True, 1), (3, True, 2), (0, False, 1)])
def test_batch_stays_on_the_gpus(
    kernels: Path, from_host: dict[str, int], gpu: int, peers: bool, other_ranks: int
) -> None:
    counts = counts_of(kernels, str(gpu), peers)
    assert counts["downloads"] == from_host["downloads"]
    # The test uploads each tensor once. From the host, both ranks upload `scale`.
    assert counts["uploaded_bytes"] == from_host["uploaded_bytes"] - STEPS * WIDTH * 4
    copies = STEPS * 3 * other_ranks
    found = counts.get("peer_copies", 0), counts.get("staged_peer_copies", 0)
    assert found == ((copies, 0) if peers else (0, copies))


def test_another_type_is_converted_on_the_host(kernels: Path, from_host: dict[str, int]) -> None:
    assert counts_of(kernels, "float64")["downloads"] == from_host["downloads"] + STEPS * 3


if __name__ == "__main__":
    train(sys.argv[1])
