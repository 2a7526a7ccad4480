"""Generated kernels at the sizes where their schedules change, against the CPU back end."""

import subprocess

import pytest
import torch
from torch import nn

from tests.cuda.test_runtime import ON_CPU
from tests.end_to_end.wrappers import Classifier, labelled, program
from tests.harness import Results, assert_same_updates

SHAPES = [(2, 4), (1, 1), (3, 33), (70, 128), (5, 1027), (2, 9000), (4100, 3), (260, 260)]
FUNCTIONS = {
    "rows": lambda x: x.softmax(1).amax(1) + x.var(1, correction=0),
    "columns": lambda x: x.sum(0) + x.amin(0),
    "everything": lambda x: x.sum() + x.amax(),
    "transpose": lambda x: (x.T.contiguous().flatten().cumsum(0) / 64).sin(),
    "scatter": lambda x: torch.zeros(7).index_add(0, (x.detach().abs() * 9).long().flatten() % 7, x.flatten()),
    "sort": lambda x: x[:, :40].sort(1).values[:, ::2],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_the_processors(export, name):
    def forward(self, x):
        return (FUNCTIONS[name](x * self.w).square().mean() + 1).log()

    model = program(forward, w=nn.Parameter(torch.ones(())))
    exported = export(model, {"x": torch.randn(50, 50)}, {"x": (0, 1)} if name != "sort" else None)
    shapes = [(rows, 50 if name == "sort" else columns) for rows, columns in SHAPES]
    data, plan, out = (
        exported.write([{"x": torch.rand(shape)} for shape in shapes]),
        exported.new_path("plan"),
        exported.new_path("out"),
    )
    subprocess.run([ON_CPU, "compile", exported.archive, "-o", plan, "--lr", "0.01"], check=True)
    subprocess.run([ON_CPU, "run", plan, "--data", data, "--out", out], check=True)
    results = exported.run(exported.compile(lr=0.01), data)
    torch.testing.assert_close(results.losses, Results(out).losses, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(results.weights, Results(out).weights)
    assert_same_updates(results.weights, Results(out).weights, model.state_dict())


def test_ptx_has_wide_accesses_shuffles_and_shared_memory(stack):
    ptx = stack.compile().with_suffix(".plan.ptx").read_text()
    for instruction in (".target sm_80", "ld.global.v4", "st.global.v4", "shfl.sync.bfly", "st.shared", "bar.sync"):
        assert instruction in ptx.replace(".nc", "")
    assert "atom.global.add" not in ptx


def test_batch_norm_in_half_precision_takes_wide_accesses_and_spills_nothing(export):
    """The command under test fails if ptxas spills."""
    stem = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = Classifier(*stem, nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 3))
    plan = export(model, labelled(4, 3, 10, 10, classes=3)).compile(precision="bf16")
    assert "ld.global.v4.b32" in plan.with_suffix(".plan.ptx").read_text().replace(".nc", "")
