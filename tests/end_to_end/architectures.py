"""Trains well-known architectures for two steps, on one device and on an uneven split, against float64 PyTorch.

    tools/python -m tests.end_to_end.architectures [NAME...]

Each line gives the worst error as a multiple of the tests' tolerance, and the plan's number of gathers. Above 1, the
error of float32 PyTorch is given too: in a deep net, one rounding that flips a ReLU can cost more than the tolerance.

    ok         within the tolerance
    rounding   outside it, and float32 PyTorch misses by half as much at its worst, and a tenth as much on each tensor
    kinks      outside it, and PyTorch is not; but the same net with softplus for ReLU is within it
    DIFFERS    outside it for some other reason
    FAILED     did not export, compile or run
"""

import argparse
import copy
import sys
import tempfile
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torchvision import models as vision
from torchvision.ops import StochasticDepth

from tests.end_to_end.reports import gathers
from tests.end_to_end.wrappers import SEQUENCE_AXES, Classifier, TokenPredictor, labelled, program, sentences
from tests.harness import Exported, allowed_error, distance, layout, train

CLASSES, VOCABULARY, LR = 10, 61, 0.001
SPLITS = (1,), (0, 1, 3)
# Export fixes whether each pool's stride divides the size of its input, so these differ by a multiple of all of them.
SIZES = (64, 70), (96, 38)


@dataclass
class Trial:
    model: nn.Module
    batches: list
    dynamic: dict = field(default_factory=dict)


def images(net, sizes=SIZES):
    batches = [labelled(rows, 3, *size, classes=CLASSES) for rows, size in zip((4, 3), sizes, strict=True)]
    return Trial(Classifier(net), batches, {"x": (0,) if sizes[0] == sizes[1] else (0, 2, 3)})


def stock(name, sizes=SIZES, **options):
    return images(vision.get_model(name, num_classes=CLASSES, **options), sizes)


def square(side):
    return ((side, side),) * 2


def vgg():
    net = vision.vgg11_bn(init_weights=False)
    net.classifier = nn.Sequential(nn.Linear(512 * 7 * 7, 32), nn.ReLU(), nn.Linear(32, CLASSES))
    return images(net, square(32))


def convnext():
    stage = vision.convnext.CNBlockConfig
    stages = [stage(16, 32, 1), stage(32, 48, 2), stage(48, None, 1)]
    return images(vision.ConvNeXt(stages, layer_scale=0.5, num_classes=CLASSES))


def swin():
    net = vision.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=CLASSES)
    return images(net, square(56))


def vit():
    net = vision.VisionTransformer(32, 8, 2, 4, 32, 64, num_classes=CLASSES)
    # torchvision starts the head at zero, which would keep the first gradient from the rest.
    net.heads.head.reset_parameters()
    return images(net, square(32))


SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
TWO_STACKS = {
    "d_model": 32,
    **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 48 for stack in ("encoder", "decoder")},
}


def text():
    return [sentences(5, 12, VOCABULARY), sentences(3, 7, VOCABULARY)]


def padding_mask(rows, length):
    return (torch.arange(length) <= torch.randint(1, length, (rows, 1))).long()


def decoder(kind, **options):
    config = hf.AutoConfig.for_model(kind, **{**SMALL, **TOKENS, **options})
    return Trial(TokenPredictor(hf.AutoModelForCausalLM.from_config(config)), text(), SEQUENCE_AXES)


def with_own_loss(net, batches):
    def forward(self, input_ids, attention_mask, labels):
        return self.net(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss

    return Trial(program(forward, net=net), batches, dict.fromkeys(batches[0], (0, 1)))


def encoder(kind, **options):
    net = hf.AutoModelForMaskedLM.from_config(hf.AutoConfig.for_model(kind, **TOKENS, **options))
    batches = [
        {
            "input_ids": batch["tokens"],
            "attention_mask": padding_mask(*batch["tokens"].shape),
            "labels": batch["labels"],
        }
        for batch in text()
    ]
    return with_own_loss(net, batches)


def translator(kind, **options):
    config = hf.AutoConfig.for_model(kind, decoder_start_token_id=1, **TOKENS, **options)
    batches = [
        {
            "input_ids": torch.randint(VOCABULARY, (len(batch["labels"]), length)),
            "attention_mask": padding_mask(len(batch["labels"]), length),
            "labels": batch["labels"],
        }
        for batch, length in zip(text(), (9, 14), strict=True)
    ]
    return with_own_loss(hf.AutoModelForSeq2SeqLM.from_config(config), batches)


def whisper():
    config = hf.WhisperConfig(num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1, **TOKENS, **TWO_STACKS)
    batches = [{"input_features": torch.randn(len(b["labels"]), 8, 20), "labels": b["labels"]} for b in text()]
    model = program(
        lambda self, input_features, labels: self.net(input_features, labels=labels).loss,
        net=hf.WhisperForConditionalGeneration(config),
    )
    return Trial(model, batches, {"labels": (0, 1)})


def hf_vit():
    config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=CLASSES, **SMALL)
    return images(hf.ViTForImageClassification(config), square(32))


class UNet(nn.Module):
    """Goes up once by a transposed convolution and once by interpolation, as both are common."""

    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = self.block(3, 8), self.block(8, 16), self.block(16, 16)
        self.middle_up, self.top_up = self.block(32, 16), self.block(16, 8)
        self.grow, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(8, CLASSES, 1)

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())

    def forward(self, x, y):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.bottom(F.max_pool2d(middle, 2)), middle.shape[2:], mode="bilinear")
        grown = self.grow(self.middle_up(torch.cat([middle, bottom], 1)))
        grown = F.pad(grown, (0, top.shape[3] - grown.shape[3], 0, top.shape[2] - grown.shape[2]))
        return F.cross_entropy(self.head(self.top_up(torch.cat([top, grown], 1))), y)


def unet():
    shapes = (4, 21, 27), (3, 17, 19)
    batches = [{"x": torch.randn(n, 3, h, w), "y": torch.randint(CLASSES, (n, h, w))} for n, h, w in shapes]
    return Trial(UNet(), batches, {"x": (0, 2, 3), "y": (0, 1, 2)})


def recurrent(kind):
    model = program(
        lambda m, x, y: F.cross_entropy(m.head(m.layers(x)[0][:, -1]), y),
        layers=kind(5, 12, num_layers=2, batch_first=True, bidirectional=True),
        head=nn.Linear(24, CLASSES),
    )
    # Export fixes the length of a recurrent layer's input.
    return Trial(model, [labelled(rows, 6, 5, classes=CLASSES) for rows in (5, 3)])


ARCHITECTURES = {
    "vgg11_bn": vgg,
    "mobilenet_v2": partial(stock, "mobilenet_v2", width_mult=0.5),
    "mobilenet_v3_small": partial(stock, "mobilenet_v3_small"),
    "efficientnet_b0": partial(stock, "efficientnet_b0"),
    "densenet": lambda: images(vision.DenseNet(8, (2, 3, 2), 16, num_classes=CLASSES)),
    "squeezenet1_1": partial(stock, "squeezenet1_1"),
    "shufflenet_v2_x0_5": partial(stock, "shufflenet_v2_x0_5"),
    "regnet_y_400mf": partial(stock, "regnet_y_400mf"),
    "googlenet": partial(stock, "googlenet", square(64), aux_logits=False, init_weights=True),
    "convnext": convnext,
    "swin": swin,
    "vit": vit,
    "bert": partial(encoder, "bert", **SMALL),
    "roberta": partial(encoder, "roberta", **SMALL),
    "distilbert": partial(encoder, "distilbert", dim=32, hidden_dim=48, n_layers=2, n_heads=4),
    "t5": partial(translator, "t5", d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4),
    "bart": partial(translator, "bart", **TWO_STACKS),
    "gpt_neox": partial(decoder, "gpt_neox"),
    "opt": partial(decoder, "opt", ffn_dim=48, word_embed_proj_dim=16),
    "qwen2": partial(decoder, "qwen2", num_key_value_heads=2),
    "mistral": partial(decoder, "mistral", num_key_value_heads=2, sliding_window=5),
    "hf_vit": hf_vit,
    "whisper": whisper,
    "unet": unet,
    "lstm": partial(recurrent, nn.LSTM),
    "gru": partial(recurrent, nn.GRU),
}


def turn_dropout_off(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout | StochasticDepth):
            module.p = 0.0
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def train_in_float32(trial, shift):
    """Rotating the rows by `shift` leaves the mathematics alone, and changes the rounding."""
    model, losses = copy.deepcopy(trial.model), []
    update = torch.optim.SGD(model.parameters(), LR)
    for batch in trial.batches:
        update.zero_grad()
        loss = model(**{name: rows.roll(shift, 0) for name, rows in batch.items()})
        loss.backward()
        update.step()
        losses.append(loss.item())
    return losses, model.state_dict()


def errors_of(actual, expected, start):
    """The error of each loss and each tensor, as a multiple of what harness.assert_trained_alike allows."""
    errors = [abs(got - want) / (1e-4 * abs(want) + 1e-6) for got, want in zip(actual[0], expected[0], strict=True)]
    for name, tensor in expected[1].items():
        errors.append(distance(actual[1][name], tensor) / allowed_error(tensor, start[name]))
    return torch.tensor(errors)


def softplus(x, *_, **__):
    return F.softplus(x)


def attempt(trial, folder, smoothed=False):
    """Whether it passed, and the rest of its line."""
    turn_dropout_off(trial.model)
    exported = Exported(folder, trial.model, trial.batches[0], trial.dynamic)
    plan, data = exported.compile(lr=LR), exported.write(trial.batches)
    measure = partial(errors_of, expected=train(trial.model, trial.batches, lr=LR), start=trial.model.state_dict())
    runs = [exported.run(plan, data, **layout(split)) for split in SPLITS]
    errors = torch.stack([measure((run.losses, run.weights)) for run in runs])
    figures = f"gathers {len(gathers(plan))}  error {errors[0].max():.3g} on one device, {errors[1].max():.3g} split"
    if errors.max() <= 1:
        return True, f"ok        {figures}"
    theirs = torch.stack([measure(train_in_float32(trial, shift)) for shift in range(4)]).amax(0)
    figures += f", up to {theirs.max():.3g} in float32 PyTorch"
    if errors.max() <= 2 * theirs.max() and (errors <= (10 * theirs).clamp(min=1)).all():
        return True, f"rounding  {figures}"
    if not smoothed:
        with mock.patch.multiple(F, relu=softplus, hardtanh=softplus):
            _, line = attempt(trial, Path(folder) / "smooth", smoothed=True)
        if line.startswith("ok"):
            return True, f"kinks     {figures}"
    return False, f"DIFFERS   {figures}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=ARCHITECTURES, metavar="NAME", help=", ".join(ARCHITECTURES))
    names = parser.parse_args().names or ARCHITECTURES
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    failures = 0
    for name in names:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            try:
                passed, line = attempt(ARCHITECTURES[name](), folder)
            except Exception as error:  # One model's failure must not hide the results of the others.
                passed, line = False, f"FAILED    {type(error).__name__}: {' '.join(str(error).split())[:600]}"
        failures += not passed
        print(f"{name:20}{line}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
