"""Peak memory is known before running, and does not grow with the steps."""

import pytest
import torch
from torch import nn

from tests.end_to_end.reports import inspect, memory_used, table
from tests.end_to_end.wrappers import labelled, program
from tests.harness import flags, layout, lockstep


def run(exported, plan, data, **options):
    return lockstep("run", plan, "--data", data, "--out", exported.new_path("out"), *flags(options))


@pytest.mark.parametrize(("rows", "split"), [(1, (1,)), (300, (1,)), (37, (0, 1, 3))])
def test_predicted_peak_is_the_measured_peak(convnet, convnet_plan, rows, split):
    predicted = table(inspect(convnet_plan, batch_size=rows, **layout(split)), "Peak memory")
    data = convnet.write([labelled(rows, 2, 5, 6, classes=3)])
    measured = memory_used(run(convnet, convnet_plan, data, steps=3, **layout(split)))
    assert [(row["peak"], row["reserved"]) for row in predicted] == measured


def test_memory_is_flat_over_10000_steps_of_changing_shapes(export):
    model = program(
        lambda self, x: (x + self.position[: x.shape[1]]).tanh().square().mean(),
        position=nn.Parameter(torch.randn(40, 64)),
    )
    shapes = [(4, 9), *((1 + index % 7, 1 + index * 11 % 39) for index in range(39))]
    batches = [{"x": torch.randn(rows, length, 64)} for rows, length in shapes]
    exported = export(model, batches[0], {"x": (0, 1)})
    plan, data = exported.compile(optimizer="adam"), exported.write(batches)
    one_epoch, many = (
        memory_used(run(exported, plan, data, steps=steps, shuffle=True, **layout((1, 2))))
        for steps in (len(batches), 10_000)
    )
    assert many == one_epoch
