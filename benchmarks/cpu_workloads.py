"""What the CPU benchmarks train. Only a StockWorkload needs more than PyTorch, and only once it is built."""

from functools import partial

from torch import nn

from benchmarks import stock_models as stock
from benchmarks.models import LanguageModel, LlamaBlock, ResNet, Tagger, UNet, pictures, segmented_pictures, text
from benchmarks.stock_models import StockWorkload
from benchmarks.workload import Recipe, Workload

ADAMW: Recipe = {"optimizer": "adamw", "lr": 0.0001, "weight-decay": 0.01}
SGD: Recipe = {"lr": 0.001, "momentum": 0.9}
WORKLOADS = {
    "resnet18": Workload(partial(ResNet, (2, 2, 2, 2), 64, False, 100), lambda: [pictures(16, 112, 100)], SGD),
    "gpt2": Workload(partial(LanguageModel, 8192, 256, 4, 4, 128), lambda: [text(8, 128, 8192)], ADAMW, (0, 1)),
    "llama": Workload(
        partial(LanguageModel, 8192, 384, 4, 6, 0, LlamaBlock), lambda: [text(4, 256, 8192)], ADAMW, (0, 1)
    ),
    "gpt2-124m": Workload(LanguageModel, lambda: [text(2, 256)], ADAMW, (0, 1)),
    "lstm": Workload(partial(Tagger, nn.LSTM, 256, False), lambda: [text(32, 128, 256)], ADAMW),
    "lstm-words": Workload(partial(Tagger, nn.LSTM, 256, False, 2048), lambda: [text(32, 128, 2048)], ADAMW),
    "bilstm": Workload(partial(Tagger, nn.LSTM, 128, True), lambda: [text(16, 128, 256)], ADAMW),
    "gru": Workload(partial(Tagger, nn.GRU, 256, False), lambda: [text(32, 128, 256)], ADAMW),
    "unet": Workload(UNet, lambda: [segmented_pictures(4, 96)], ADAMW),
    "hf-gpt2": StockWorkload(stock.gpt2, lambda: [stock.packed("gpt2", 2, 128)], ADAMW),
    "bert": StockWorkload(stock.bert, lambda: [stock.tagged("bert", 8, n) for n in (83, 45, 110)], ADAMW),
    "qwen": StockWorkload(stock.qwen, lambda: [stock.padded("qwen3", 2, n) for n in (91, 70, 118)], ADAMW),
    "t5": StockWorkload(
        stock.t5, lambda: [stock.translated("t5", 6, *n) for n in ((87, 29), (58, 35), (104, 22))], ADAMW
    ),
    "mixtral": StockWorkload(stock.mixtral, lambda: [stock.packed("mixtral", 4, 128)], ADAMW),
    "lora": StockWorkload(stock.lora, lambda: [stock.answered("llama", 4, n) for n in (77, 54, 101)], ADAMW),
    "vit": StockWorkload(stock.vit, lambda: [pictures(4, 224)], ADAMW),
    "mixer": StockWorkload(stock.mixer, lambda: [pictures(4, 224)], ADAMW),
    "convnext": StockWorkload(stock.convnext, lambda: [pictures(8, 160)], ADAMW),
    "resnext": StockWorkload(stock.resnext, lambda: [pictures(12, 128)], SGD),
    "efficientnet": StockWorkload(stock.efficientnet, lambda: [pictures(16, 160)], SGD),
}
