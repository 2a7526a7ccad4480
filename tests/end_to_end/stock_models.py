"""Trains models of transformers and timm as they come, through lockstep.compile, on an uneven split.

    tools/python -m tests.end_to_end.stock_models [NAME...]

Each has its default configuration apart from its sizes. It "trains unchanged" if it takes two AdamW steps so, with its
dropout and its cache. It "matches" if, with every rate of dropout at 0, two SGD steps on batches of different shapes
give float64 PyTorch's losses and weights. The figure is the worst error as a multiple of the tests' tolerance. Above 1,
float32 PyTorch's own is given too, and a model matches if it is within twice that.
"""

import argparse
import copy
import math
import sys
import warnings
from functools import partial

import timm
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import lockstep
from tests.end_to_end.architectures import errors_of

CLASSES, VOCABULARY, LR = 10, 61, 0.001
LAYOUT = {"devices": "cpu:0,cpu:1", "split": [1, 2]}
SHAPES = (5, 12), (3, 7)  # rows and tokens
# The names that configurations have for their sizes.
SIZES = {
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim emb_dim pooler_hidden_size projection_dim",
    48: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim d_inner ffn_hidden_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads rotary_dim "
    "num_key_value_heads",
    8: "head_dim d_kv",
    VOCABULARY: "vocab_size decoder_vocab_size",
}


def small_config(kind, **sizes):
    default = hf.AutoConfig.for_model(kind).to_dict()
    shrunk = {name: size for size, names in SIZES.items() for name in names.split() if default.get(name)}
    tokens = {name: 1 for name, x in default.items() if name.endswith("token_id") and x and not x < VOCABULARY}
    return hf.AutoConfig.for_model(kind, **{**shrunk, **tokens, **sizes})


def own_loss(model, batch):
    return model(**batch).loss


def text(auto, kind, translates=False, **sizes):
    batches = []
    for rows, length in SHAPES:
        mask = (torch.arange(length) <= torch.randint(2, length, (rows, 1))).long()
        tokens = torch.randint(4, VOCABULARY, (rows, length))
        labels = torch.randint(4, VOCABULARY, (rows, length - 2)) if translates else tokens.masked_fill(mask == 0, -100)
        batches.append(hf.BatchEncoding({"input_ids": tokens, "attention_mask": mask, "labels": labels}))
    return auto.from_config(small_config(kind, **sizes)), batches, own_loss


def hf_images(kind, **sizes):
    model = hf.AutoModelForImageClassification.from_config(small_config(kind, num_labels=CLASSES, **sizes))
    batches = [{"pixel_values": torch.randn(n, 3, 32, 32), "labels": torch.randint(CLASSES, (n,))} for n, _ in SHAPES]
    return model, batches, own_loss


def whisper():
    model = hf.WhisperForConditionalGeneration(small_config("whisper", max_source_positions=10, num_mel_bins=8))
    batches = [
        {"input_features": torch.randn(n, 8, 20), "labels": torch.randint(4, VOCABULARY, (n, k))} for n, k in SHAPES
    ]
    return model, batches, own_loss


def timm_images(name, side=64, **sizes):
    batches = [{"x": torch.randn(n, 3, side, side), "y": torch.randint(CLASSES, (n,))} for n, _ in SHAPES]
    model = timm.create_model(name, num_classes=CLASSES, **sizes)
    return model, batches, lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"])


decoder = partial(text, hf.AutoModelForCausalLM)
encoder = partial(text, hf.AutoModelForMaskedLM)
translator = partial(text, hf.AutoModelForSeq2SeqLM, translates=True)
DECODERS = "gpt2 gpt_neox gptj opt bloom falcon llama mistral qwen2 qwen3 gemma gemma2 phi phi3 olmo2 stablelm granite"
ENCODERS = "bert roberta distilbert albert electra deberta-v2 mpnet modernbert"
PATCHES = {"img_size": 64, "depth": 2, "embed_dim": 48, "num_heads": 4}

MODELS = {
    **{kind: partial(decoder, kind) for kind in DECODERS.split()},
    **{kind: partial(encoder, kind) for kind in ENCODERS.split()},
    **{kind: partial(translator, kind) for kind in ("mt5", "bart", "pegasus", "marian", "m2m_100")},
    "t5": partial(translator, "t5", decoder_start_token_id=0),
    "whisper": whisper,
    "vit": partial(hf_images, "vit", image_size=32, patch_size=8),
    "dinov2": partial(hf_images, "dinov2", image_size=32, patch_size=8),
    "convnext": partial(hf_images, "convnext", hidden_sizes=[8, 16, 24, 32], depths=[1, 1, 1, 1]),
    "timm/resnet18": partial(timm_images, "resnet18"),
    "timm/mobilenetv3_small_050": partial(timm_images, "mobilenetv3_small_050"),
    "timm/tf_efficientnet_b0": partial(timm_images, "tf_efficientnet_b0"),
    "timm/regnety_002": partial(timm_images, "regnety_002"),
    "timm/nf_resnet26": partial(timm_images, "nf_resnet26", side=32),
    "timm/convnextv2_atto": partial(timm_images, "convnextv2_atto", depths=(1, 1, 1, 1)),
    "timm/vit_tiny_patch16_224": partial(timm_images, "vit_tiny_patch16_224", **PATCHES),
    "timm/beit_base_patch16_224": partial(timm_images, "beit_base_patch16_224", **PATCHES),
    "timm/eva02_tiny_patch14_224": partial(timm_images, "eva02_tiny_patch14_224", 56, **PATCHES | {"img_size": 56}),
    "timm/swin_tiny_patch4_window7_224": partial(
        timm_images, "swin_tiny_patch4_window7_224", 56, img_size=56, embed_dim=12, depths=(2, 2), num_heads=(2, 4)
    ),
    "timm/mixer_s16_224": partial(timm_images, "mixer_s16_224", img_size=64),
    "timm/poolformer_s12": partial(timm_images, "poolformer_s12"),
}


def train(model, batches, loss, make_optimizer):
    trainer = lockstep.compile(model, batches[0], optimizer=make_optimizer(model.parameters()), loss=loss, **LAYOUT)
    return [trainer.step(batch) for batch in batches], model.state_dict()


def train_eagerly(model, batches, loss, dtype):
    model, losses = copy.deepcopy(model).to(dtype), []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for batch in batches:
        optimizer.zero_grad()
        value = loss(model, {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()})
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses, model.state_dict()


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if "drop" in name and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def attempt(model, batches, loss):
    """Whether it passed, and the rest of its row."""
    losses, _ = train(copy.deepcopy(model), batches[:1] * 2, loss, torch.optim.AdamW)
    if not all(map(math.isfinite, losses)):
        return False, f"no: its losses are {losses} | "
    start = copy.deepcopy(without_dropout(model).state_dict())
    exact, rounded = (train_eagerly(model, batches, loss, dtype) for dtype in (torch.float64, torch.float32))
    ours = train(model, batches, loss, partial(torch.optim.SGD, lr=LR))
    error, theirs = (errors_of(each, exact, start).max().item() for each in (ours, rounded))
    matches = error <= max(1, 2 * theirs)
    return matches, f"yes | {'yes' if matches else 'no'}: {error:.2g}" + f" (PyTorch {theirs:.2g})" * (error > 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    names = parser.parse_args().names or MODELS
    if unknown := set(names) - MODELS.keys():
        parser.error(f"there is no {min(unknown)}")
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    failures = 0
    print("| model | trains unchanged | matches |\n| --- | --- | --- |")
    for name in names:
        torch.manual_seed(0)
        try:
            passed, row = attempt(*MODELS[name]())
        except Exception as error:  # One model's failure must not hide the results of the others.
            passed, row = False, f"no: {type(error).__name__}: {' '.join(str(error).split())[:600]} | "
        failures += not passed
        print(f"| {name} | {row} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
