"""How the package hands tensors over. PyTorch has no CUDA here, so a subclass only claims to be on a GPU."""

from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

import lockstep
from lockstep._dlpack import batch_capsules, capsule, in_place, settle
from tests.harness import LOCKSTEP_OPT


class ClaimsGpu(Tensor):
    is_cuda = True
    device = torch.device("cuda:1")

    def cpu(self) -> Tensor:  # type: ignore[override]
        return self.as_subclass(Tensor).clone()


@pytest.fixture
def current_stream(monkeypatch: pytest.MonkeyPatch) -> mock.Mock:
    stream = mock.Mock()
    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    return stream


@pytest.mark.parametrize("on_gpus", [False, True])
def test_batch_is_copied_to_the_host_only_for_cpus(current_stream: mock.Mock, on_gpus: bool) -> None:
    x = torch.randn(3, 2)
    given = batch_capsules({"x": x.as_subclass(ClaimsGpu), "turned": x.T.as_subclass(ClaimsGpu)}, on_gpus)
    taken, turned = from_dlpack(given["x"]), from_dlpack(given["turned"])
    assert (taken.data_ptr() == x.data_ptr()) == on_gpus
    assert torch.equal(taken, x) and torch.equal(turned, x.T) and turned.is_contiguous()
    assert current_stream.mock_calls == [mock.call(ClaimsGpu.device), mock.call().synchronize()] * on_gpus


def test_only_host_capsules_are_the_default(current_stream: mock.Mock) -> None:
    x = torch.randn(3)
    assert from_dlpack(capsule("x", x.as_subclass(ClaimsGpu))).data_ptr() != x.data_ptr()
    settle([x])
    current_stream.assert_not_called()


def test_in_place_never_copies() -> None:
    weight = nn.Parameter(torch.randn(3, 2))
    assert from_dlpack(in_place(weight)).data_ptr() == weight.data_ptr()
    for unfit in weight.T, torch._neg_view(weight), weight.to_sparse(), weight.to("meta"):
        with pytest.raises(lockstep.Error, match="dense, contiguous"):
            in_place(unfit)


class Echo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, brain: Tensor, half: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ((brain + half) * self.weight).mean(), -brain, -half


def test_half_precision_batch_arrives_exactly(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LOCKSTEP_COMPILER", str(LOCKSTEP_OPT.with_name("lockstep")))
    brain, half = torch.randn(3, 2).bfloat16(), torch.randn(3, 2).half()
    outputs = lockstep.compile(Echo(), (brain.float(), half.float()), lr=0.1).evaluate((brain, half))
    torch.testing.assert_close(tuple(outputs[1:]), (-brain, -half), rtol=0, atol=0)
