"""The models that the benchmarks train. They need nothing but PyTorch, and each returns its loss."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Batch = dict[str, Tensor]
IGNORED = -100  # The label that cross_entropy leaves out.


class Gpt2Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float = 0, window: int = 0) -> None:
        super().__init__()
        self.heads, self.window, self.drop = heads, window, nn.Dropout(dropout)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.attend(x).chunk(3, 2))
        mask = None
        if self.window:
            places = torch.arange(x.shape[1], device=x.device)
            mask = (places <= places[:, None]) & (places > places[:, None] - self.window)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, self.drop.p, is_causal=mask is None)
        x = x + self.drop(self.merge(mixed.transpose(1, 2).flatten(2)))
        result: Tensor = x + self.drop(self.feed(x))
        return result


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.norms = nn.ModuleList([nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)])
        self.query, self.merge = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 8 * width // 3, bias=False) for _ in range(2))
        self.down = nn.Linear(8 * width // 3, width, bias=False)

    def rotate(self, x: Tensor) -> Tensor:
        rates = 1e4 ** -(torch.arange(0, self.head_width, 2, device=x.device) / self.head_width)
        angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
        first, second = x.chunk(2, 3)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], 3
        )

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norms[0](x)
        query, key, value = (
            layer(normal).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(
            self.rotate(query), self.rotate(key), value, is_causal=True, enable_gqa=True
        )
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        normal = self.norms[1](x)
        result: Tensor = x + self.down(F.silu(self.gate(normal)) * self.up(normal))
        return result


class LanguageModel(nn.Module):
    """By default GPT-2 124M, without dropout. Blocks that know their positions need no `context`."""

    def __init__(
        self,
        vocabulary: int = 50257,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        context: int = 1024,
        block: Callable[[int, int], nn.Module] = Gpt2Block,
    ) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.places = nn.Parameter(0.01 * torch.randn(context, width)) if context else None
        self.blocks = nn.Sequential(*(block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width) if context else nn.RMSNorm(width, 1e-5)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = F.embedding(tokens, self.words)
        if self.places is not None:
            x = x + self.places[: tokens.shape[1]]
        return F.cross_entropy(F.linear(self.norm(self.blocks(x)), self.words).flatten(0, 1), labels.flatten())


def convolution(inputs: int, outputs: int, window: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [
                convolution(inputs, width, 1),
                nn.ReLU(),
                convolution(width, width, 3, stride),
                nn.ReLU(),
                convolution(width, self.outputs, 1),
            ]
        else:
            layers = [convolution(inputs, width, 3, stride), nn.ReLU(), convolution(width, width, 3)]
        self.body = nn.Sequential(*layers)
        self.shortcut = (
            nn.Identity() if (inputs, stride) == (self.outputs, 1) else convolution(inputs, self.outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class ResNet(nn.Module):
    """By default ResNet-50."""

    def __init__(
        self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, bottleneck: bool = True, classes: int = 1000
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        channels = width
        for stage, depth in enumerate(depths):
            for place in range(depth):
                block = Residual(channels, width << stage, 2 if stage > 0 and place == 0 else 1, bottleneck)
                self.body.append(block)
                channels = block.outputs
        self.head = nn.Linear(channels, classes)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


def two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (inputs, outputs):
        layers.extend([nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()])
    return layers


class UNet(nn.Module):
    """Gives each pixel a label."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256), classes: int = 21) -> None:
        super().__init__()
        levels = list(itertools.pairwise(widths))
        self.stem = two_convolutions(3, widths[0])
        self.down = nn.ModuleList(two_convolutions(narrow, wide) for narrow, wide in levels)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in reversed(levels))
        self.merge = nn.ModuleList(two_convolutions(2 * narrow, narrow) for narrow, _ in reversed(levels))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x, skips = self.stem(images), []
        for down in self.down:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return F.cross_entropy(self.head(x), labels)


class Tagger(nn.Module):
    """Two recurrent layers that give each token a label."""

    def __init__(self, layer: type[nn.GRU | nn.LSTM], width: int, two_way: bool, vocabulary: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.core = layer(width, width, 2, batch_first=True, bidirectional=two_way)
        self.head = nn.Linear(width * (1 + two_way), vocabulary)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.core(self.embed(tokens))[0]).flatten(0, 1), labels.flatten())


def text(rows: int, length: int, vocabulary: int = 50257) -> Batch:
    return {name: torch.randint(vocabulary, (rows, length)) for name in ("tokens", "labels")}


def pictures(rows: int, side: int, classes: int = 1000) -> Batch:
    return {"images": torch.randn(rows, 3, side, side), "labels": torch.randint(classes, (rows,))}


def segmented_pictures(rows: int, side: int, classes: int = 21) -> Batch:
    """One pixel in twenty has no label."""
    labels = torch.randint(classes, (rows, side, side))
    return pictures(rows, side) | {"labels": labels.masked_fill(torch.rand(labels.shape) < 0.05, IGNORED)}
