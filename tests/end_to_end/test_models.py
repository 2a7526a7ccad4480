"""Whole models, on shapes that change from step to step, against float64 PyTorch."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock

from lockstep import assign
from tests.end_to_end.reports import assert_gathers_only_row_counts, gathers
from tests.end_to_end.wrappers import SEQUENCE_AXES, Classifier, TokenPredictor, labelled, sentences

# With the default eps, Adam would turn the rounding of a zero gradient into a full step.
ADAMW = {"optimizer": "adamw", "lr": 0.003, "eps": 1e-4, "weight_decay": 0.1}


def text():
    return [sentences(rows, length, 43) for rows, length in ((6, 11), (3, 18), (1, 5), (5, 1))]


def test_residual_net(export):
    shortcut = nn.Sequential(nn.Conv2d(6, 10, 1, 2, bias=False), nn.BatchNorm2d(10))
    model = Classifier(
        nn.Conv2d(3, 6, 5, 2, 2, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        BasicBlock(6, 6),
        BasicBlock(6, 10, 2, shortcut),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(10, 4),
    )
    # Export fixes whether the pool's stride divides the size of its input.
    batches = [labelled(n, 3, h, w, classes=4) for n, h, w in ((5, 24, 28), (3, 19, 35), (1, 31, 20))]
    plan = export(model, batches[0], {"x": (0, 2, 3)}).check_training(batches, lr=0.01, momentum=0.9)
    assert gathers(plan) == []


def test_gpt2(export):
    config = hf.GPT2Config(vocab_size=43, n_positions=20, n_embd=24, n_layer=2, n_head=3, use_cache=False)
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0})
    batches = text()
    exported = export(TokenPredictor(hf.GPT2LMHeadModel(config)), batches[0], SEQUENCE_AXES)
    assert gathers(exported.check_training(batches, clip_norm=0.5, **ADAMW)) == []


def test_llama(export):
    config = hf.LlamaConfig(
        vocab_size=43,
        hidden_size=24,
        intermediate_size=40,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    batches = text()
    exported = export(TokenPredictor(hf.LlamaForCausalLM(config)), batches[0], SEQUENCE_AXES)
    assert gathers(exported.check_training(batches)) == []


class Transcriber(nn.Module):
    """Decodes only as far as the batch's longest transcript, a length that it reads from the data."""

    def __init__(self):
        super().__init__()
        self.listen, self.letters, self.spell = nn.Linear(7, 12), nn.Embedding(15, 12), nn.Linear(12, 15)
        self.core = nn.Transformer(12, 2, 1, 1, 20, dropout=0.0, batch_first=True)

    def forward(self, sound, duration, said):
        silent = torch.arange(sound.shape[1]) >= duration[:, None]
        later = torch.ones(said.shape[1], said.shape[1], dtype=torch.bool).triu(1)
        hidden = self.core(
            self.listen(sound),
            self.letters(F.pad(said, (1, -1), value=1)),
            tgt_mask=later,
            tgt_is_causal=True,
            src_key_padding_mask=silent,
            memory_key_padding_mask=silent,
        )
        longest = (said > 0).sum(1).max().item()
        torch._check(longest >= 1)
        torch._check(longest <= said.shape[1])
        scores = self.spell(hidden.narrow(1, 0, longest))
        return F.cross_entropy(scores.flatten(0, 1), said.narrow(1, 0, longest).flatten(), label_smoothing=0.1)


def test_encoder_decoder_with_a_length_from_the_data(export):
    batches = [
        {
            "sound": torch.randn(rows, frames, 7),
            "duration": torch.randint(1, frames + 1, (rows,)),
            "said": torch.randint(2, 15, (rows, room)) * (torch.arange(room) < torch.randint(1, room, (rows, 1))),
        }
        for rows, frames, room in ((5, 13, 8), (2, 21, 11), (1, 4, 3))
    ]
    export(Transcriber(), batches[0], {"sound": (0, 1), "said": (0, 1)}).check_training(batches)


class Detector(nn.Module):
    """Learned queries attend to an image, and each object is scored against the query that suits it best."""

    def __init__(self):
        super().__init__()
        self.backbone, self.queries = nn.Conv2d(3, 8, 3, 2, 1), nn.Parameter(torch.randn(5, 1, 8))
        self.decoder = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0)
        self.kind, self.box = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, image, boxes, kinds, count):
        memory = self.backbone(image).flatten(2).permute(2, 0, 1)
        hidden = self.decoder(self.queries.expand(-1, image.shape[0], -1), memory).transpose(0, 1)
        scores = self.kind(hidden).log_softmax(2)
        distance = (self.box(hidden).sigmoid()[:, None] - boxes[:, :, None]).square().sum(3)
        cost = 5 * distance - scores.transpose(1, 2)[torch.arange(image.shape[0])[:, None], kinds]
        query = assign(cost.detach(), count)[..., None]
        real = torch.arange(boxes.shape[1]) < count[:, None]
        idle = ~((query == torch.arange(5)) & real[..., None]).any(1)
        return cost.gather(2, query)[real].sum() / count.sum().clamp(min=1) - (scores[..., 3] * idle).mean()


def test_detector_with_set_matching(export):
    batches = [
        {
            "image": torch.randn(len(count), 3, height, width),
            "boxes": torch.rand(len(count), room, 4),
            "kinds": torch.randint(3, (len(count), room)),
            "count": torch.tensor(count),
        }
        for count, room, height, width in (
            ([3, 0, 1, 2], 3, 10, 14),
            ([1], 1, 7, 9),
            ([0, 0], 2, 6, 6),
            ([5, 4], 5, 9, 8),
        )
    ]
    exported = export(Detector(), batches[0], {"image": (0, 2, 3), "boxes": (0, 1), "kinds": (0, 1)})
    assert_gathers_only_row_counts(exported.check_training(batches, clip_norm=0.1, **ADAMW))
