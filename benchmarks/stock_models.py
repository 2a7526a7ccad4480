"""Models of transformers, peft, timm and torchvision, with random weights, and batches as their collators make them.

They are smaller than the published models, and otherwise keep the libraries' defaults, dropout included. Each function
imports its own library, so that a process's resident memory counts only what its model needs.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.models import IGNORED, Batch
from benchmarks.workload import Workload, changing_axes

WORDS = {"gpt2": 50257, "bert": 30522, "qwen3": 151936, "t5": 32128, "mixtral": 32000, "llama": 49152}
TAGS = 9


class StockWorkload(Workload):
    """Is exported by `lockstep.export`, since plain torch.export refuses some of these models."""

    def export(self, path: Path) -> None:
        import lockstep

        model, batches = self.build()
        lockstep.export(model, batches[0], path, dynamic=changing_axes(batches))


class Text(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        loss: Tensor = self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss
        return loss


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(images), labels)


def from_transformers(task: str, kind: str, **settings: object) -> Any:
    """The cache of keys and values is off, as under transformers' Trainer."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS[kind], use_cache=False, **settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def sizes(layers: int, width: int, inner: int, heads: int) -> dict[str, int]:
    return {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}


def gpt2() -> nn.Module:
    return Text(from_transformers("CausalLM", "gpt2", n_layer=4, n_embd=384, n_head=6))


def bert() -> nn.Module:
    return Text(from_transformers("TokenClassification", "bert", **sizes(4, 512, 2048, 8), num_labels=TAGS))


def qwen() -> nn.Module:
    settings = {"head_dim": 64, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return Text(from_transformers("CausalLM", "qwen3", **sizes(4, 256, 768, 4), **settings))


def t5() -> nn.Module:
    """T5-small with two layers on each side."""
    return Text(from_transformers("Seq2SeqLM", "t5", num_layers=2, num_decoder_layers=2, decoder_start_token_id=0))


def mixtral() -> nn.Module:
    """Each token goes to two of eight experts, and the loss includes the router's load balancing."""
    settings = {"num_key_value_heads": 2, "output_router_logits": True}
    return Text(from_transformers("CausalLM", "mixtral", **sizes(3, 256, 896, 4), **settings))


def lora() -> nn.Module:
    """Adapters on all the linear layers of a frozen Llama."""
    import peft

    base = from_transformers(
        "CausalLM", "llama", **sizes(3, 576, 1536, 9), num_key_value_heads=3, tie_word_embeddings=True
    )
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    return Text(peft.get_peft_model(base, config))


def vit() -> nn.Module:
    import timm

    return Classifier(timm.create_model("vit_small_patch16_224", depth=4, drop_path_rate=0.1))


def mixer() -> nn.Module:
    """Mixer-S/16 with four blocks."""
    from timm.models.mlp_mixer import MlpMixer

    return Classifier(MlpMixer(num_blocks=4))


def convnext() -> nn.Module:
    import timm

    return Classifier(timm.create_model("convnext_tiny", depths=(1, 1, 2, 1)))


def resnext() -> nn.Module:
    """ResNeXt-50 32x4d with one block in each stage."""
    from torchvision.models.resnet import Bottleneck, ResNet

    return Classifier(ResNet(Bottleneck, [1, 1, 1, 1], groups=32, width_per_group=4))


def efficientnet() -> nn.Module:
    """EfficientNet-B0 with 8 of its 16 blocks."""
    from torchvision.models.efficientnet import EfficientNet, MBConvConfig

    stages = [  # expansion, window, stride, inputs, outputs, blocks
        (1, 3, 1, 32, 16, 1),
        (6, 3, 2, 16, 24, 1),
        (6, 5, 2, 24, 40, 2),
        (6, 3, 2, 40, 80, 1),
        (6, 5, 1, 80, 112, 1),
        (6, 5, 2, 112, 192, 1),
        (6, 3, 1, 192, 320, 1),
    ]
    return Classifier(EfficientNet([MBConvConfig(*stage) for stage in stages], dropout=0.2))


def packed(kind: str, rows: int, length: int) -> Batch:
    tokens = torch.randint(WORDS[kind], (rows, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def padded(kind: str, rows: int, length: int) -> Batch:
    """One row is full, and each of the others at least half full. The padding's labels are ignored."""
    lengths = torch.randint(length // 2, length, (rows, 1))
    lengths[torch.randint(rows, ())] = length
    mask = torch.arange(length) < lengths
    tokens = torch.randint(1, WORDS[kind], (rows, length)) * mask
    return {"input_ids": tokens, "labels": tokens.where(mask, IGNORED), "attention_mask": mask.long()}


def tagged(kind: str, rows: int, length: int) -> Batch:
    batch = padded(kind, rows, length)
    return batch | {"labels": torch.randint(TAGS, (rows, length)).where(batch["labels"] != IGNORED, IGNORED)}


def translated(kind: str, rows: int, length: int, target_length: int) -> Batch:
    return padded(kind, rows, length) | {"labels": padded(kind, rows, target_length)["labels"]}


def answered(kind: str, rows: int, length: int) -> Batch:
    """The first quarter is a prompt, which does not count in the loss."""
    batch = padded(kind, rows, length)
    batch["labels"][:, : length // 4] = IGNORED
    return batch
