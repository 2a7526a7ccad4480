"""Programs that other trainers run at one shape and not at the next."""

import operator

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import assert_gathers_only_row_counts, gathers
from tests.end_to_end.wrappers import program
from tests.harness import assert_trained_alike, layout, train


def test_broadcast_max_and_min_when_no_axis_expands(export):
    def forward(self, x, z):
        rows, table = self.first(x)[:, None], self.second(z)
        return torch.max(rows, table).sin().mean() + torch.min(rows, table).square().mean()

    batches = [{"x": torch.randn(n, 4), "z": torch.randn(m, 4)} for n, m in ((6, 3), (1, 1), (1, 5), (4, 1), (5, 5))]
    model = program(forward, first=nn.Linear(4, 7), second=nn.Linear(4, 7))
    export(model, batches[0]).check_training(batches, batch_axis="z=none")


def test_view_after_permute_at_every_image_size(export):
    def forward(self, x):
        features = self.conv(x)
        tokens = self.mix(features.flatten(2).permute(2, 0, 1))
        tokens[..., 1::2].mul_(0.25)
        return (tokens.permute(1, 2, 0).view(features.shape) - features).square().mean()

    batches = [{"x": torch.randn(n, 2, h, w)} for n, h, w in ((4, 10, 16), (3, 7, 5), (1, 2, 9), (5, 1, 1))]
    model = program(forward, conv=nn.Conv2d(2, 6, 3, 2, 1), mix=nn.Linear(6, 6))
    export(model, batches[0], {"x": (0, 2, 3)}).check_training(batches)


def test_pool_exported_without_its_remainder_condition_takes_every_size(export, monkeypatch):
    # PyTorch's shape rule for pools branches on size % stride, to no effect, and so records that as a condition.
    monkeypatch.setattr("torch._meta_registrations.div_rtn", operator.floordiv)
    model = program(
        lambda self, x: F.avg_pool2d(F.max_pool2d(self.conv(x), 3, 2, 1), 2).square().mean(), conv=nn.Conv2d(2, 3, 1)
    )
    batches = [{"x": torch.randn(n, 2, h, w)} for n, h, w in ((4, 12, 16), (3, 9, 14), (1, 6, 11))]
    export(model, batches[0], {"x": (0, 2, 3)}).check_training(batches)


def test_masked_rows_reshape_may_be_none_and_have_gradients(export):
    def forward(self, boxes):
        keep = boxes[:, 0] > 0
        corners = self.second(self.first(boxes)[keep]).reshape(-1, 2, 2)
        return (corners[:, 0] * corners[:, 1]).sum() / keep.sum().clamp(min=1) + self.first.bias.square().sum()

    def boxes(*signs):
        return {"boxes": (torch.rand(len(signs), 4) + 0.1) * torch.tensor(signs)[:, None]}

    batches = [boxes(1, -1, 1, 1, -1, 1), boxes(-1, -1, -1), boxes(-1, -1, 1, 1), boxes(1), boxes(1, 1, 1, 1, 1)]
    model = program(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    assert_gathers_only_row_counts(export(model, batches[0]).check_training(batches))


def test_longest_sequence_is_the_whole_batchs(export):
    def forward(self, x, lengths):
        longest = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[1])
        hidden = self.layer(x.narrow(1, 0, longest))
        return hidden.square().mean(), hidden

    batches = [{"x": torch.randn(len(n), 9, 3), "lengths": torch.tensor(n)} for n in ([2, 1, 3, 7], [8, 1], [1])]
    exported = export(program(forward, layer=nn.Linear(3, 5)), batches[0], {"x": (0, 1)})
    exported.check_training(batches)
    results = exported.run(exported.compile(eval=True), batches[:1], **layout((1, 0, 1)))
    torch.testing.assert_close(results.outputs["output_1"], exported.model(**batches[0])[1])


def test_list_dict_and_keyword_inputs(export):
    def forward(self, pair, extra, *, gain):
        return (self.layer(pair[0] + extra["shift"]) * gain - pair[1]).square().mean()

    batches = [
        {"pair": [torch.randn(n, 3), torch.randn(n, 2)], "extra": {"shift": torch.randn(n, 3)}, "gain": torch.rand(())}
        for n in (5, 1, 2)
    ]
    export(program(forward, layer=nn.Linear(3, 2)), batches[0]).check_training(batches)


def test_batch_on_another_axis(export):
    model = program(lambda self, x, y: F.cross_entropy(self.layer(x).mean(0), y), layer=nn.Linear(3, 4))
    batches = [{"x": torch.randn(t, n, 3), "y": torch.randint(4, (n,))} for t, n in ((6, 5), (2, 1), (1, 7))]
    assert gathers(export(model, batches[0], {"x": (0, 1)}).check_training(batches, batch_axis="x=1")) == []


def test_any_subset_of_the_devices(convnet, convnet_plan, pictures):
    results = convnet.run(convnet_plan, pictures, devices="cpu:3,cpu:0,cpu:2", split="5,0,2")
    assert_trained_alike(results, train(convnet.model, pictures, lr=0.05, momentum=0.9), convnet.model.state_dict())


def test_attention_among_queries_that_every_row_shares(export):
    def forward(self, x):
        queries = self.queries.expand(x.shape[0], -1, -1, -1)
        mixed = torch.nn.functional.scaled_dot_product_attention(queries, queries, queries)
        return (mixed.sin() * x).mean() + mixed.square().mean()

    batches = [{"x": torch.randn(rows, 2, 5, 8)} for rows in (4, 1, 7)]
    export(program(forward, queries=nn.Parameter(torch.randn(1, 2, 5, 8))), batches[0]).check_training(batches)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_many_pieces_and_overlapping_slices(export):
    def forward(self, x):
        steps = self.recur(x)[0]
        return sum((steps[:, start : start + 3] * (start - 9)).sin().mean() for start in range(0, 67, 2))

    model = program(forward, recur=nn.RNN(3, 4, batch_first=True))
    batches = [{"x": torch.randn(rows, 70, 3)} for rows in (3, 2)]
    export(model, batches[0]).check_training(batches, [(1, 1)], lr=0.001)


def test_strided_pointwise_convolution_at_odd_and_even_sizes(export):
    model = program(
        lambda self, x: self.thin(self.first(x)).sin().mean(), first=nn.Conv2d(2, 3, 1), thin=nn.Conv2d(3, 4, 1, (2, 3))
    )
    batches = [{"x": torch.randn(3, 2, *size)} for size in ((8, 9), (7, 10), (1, 2), (2, 5))]
    export(model, batches[0], {"x": (0, 2, 3)}).check_training(batches, [(1, 2)])
