"""Small versions of the examples, which download nothing."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch.utils.data import TensorDataset

from examples import detr, distilgpt2, gan, las, lora, mixup, pvt, quantized_resnet, speech, t5, wav2vec2


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def small_detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {
        "d_model": 16,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    config = transformers.DetrConfig(
        backbone_config=backbone,
        encoder_layers=1,
        decoder_layers=2,
        num_queries=5,
        num_labels=3,
        auxiliary_loss=True,
        init_std=0.3,
        **sizes,
    )
    return transformers.DetrForObjectDetection(config).eval()


def test_detr(small_detr):
    gaps = detr.run(small_detr, [(40, 56), (33, 71)], steps=3, warmup_steps=2)
    assert len(gaps) == 6 and max(gaps.values()) < 1e-4


def test_detr_has_the_loss_of_transformers(small_detr):
    batch = detr.scenes(3, 40, 56)
    targets = [
        {"boxes": b[:n], "class_labels": c[:n]}
        for b, c, n in zip(batch["boxes"], batch["labels"], batch["count"], strict=True)
    ]
    torch.testing.assert_close(
        detr.Detector(small_detr)(**batch), small_detr(batch["image"], batch["mask"], labels=targets).loss
    )


def test_las():
    assert las.run(width=8, layers=2, steps=3) < 1e-5


def test_wav2vec2():
    encoder = {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2], "num_conv_pos_embeddings": 8}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **encoder, **sizes, **wav2vec2.SETTINGS)
    data = [
        {"input_values": torch.randn(3, length), "labels": torch.randint(1, 32, (3, letters))}
        for length, letters in [(200, 5), (333, 7), (150, 2)]
    ]
    data[1]["labels"][0, 3:] = -100
    against_pytorch, *_ = wav2vec2.run(transformers.Wav2Vec2ForCTC(config), data)
    assert against_pytorch.loss < 1e-5 and against_pytorch.weights < 1e-2


def test_distilgpt2(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    assert (
        max(
            distilgpt2.run(
                transformers.GPT2LMHeadModel(config), torch.randint(50, (99,)), tmp_path, steps=3, length=12
            ).values()
        )
        < 1e-5
    )


def test_quantized_resnet():
    labels = torch.randint(4, (512,))
    data = TensorDataset((torch.rand(4, 8, 8)[labels] * 200 + torch.rand(512, 8, 8) * 50).byte(), labels)
    layers = (
        torch.nn.Conv2d(3, 8, 3, 2),
        torch.nn.ReLU(),
        torchvision.models.resnet.BasicBlock(8, 8),
        torch.nn.Flatten(),
        torch.nn.Linear(72, 4),
    )
    results = quantized_resnet.run(torch.nn.Sequential(*layers), data, data, steps=20)
    assert results.pop("first step") < 1e-3 and min(results.values()) > 0.95


def test_pvt():
    sizes = {
        "depths": [1, 1],
        "sr_ratios": [2, 1],
        "hidden_sizes": [8, 16],
        "patch_sizes": [7, 3],
        "strides": [4, 2],
        "num_attention_heads": [1, 2],
        "mlp_ratios": [2, 2],
    }
    assert pvt.run(transformers.PvtV2Config(num_encoder_blocks=2, num_labels=4, **sizes), side=32, steps=4) < 2e-3


def test_speech():
    assert speech.run(width=32, layers=1, steps=4) < 1e-5


def test_gan():
    results = gan.run(steps=500, compared=20)
    assert results["gap"] < 1e-4 and 1.5 < results["radius"] < 2.5


def test_lora(tmp_path):
    tokenizer = transformers.ByT5Tokenizer(chat_template="{{ messages[-1].content }}: ")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=384, num_hidden_layers=1, initializer_range=0.2, **sizes)
    gaps = lora.run(transformers.LlamaForCausalLM(config).bfloat16(), tokenizer, tmp_path, steps=5)
    assert gaps["loss"] < 2e-3 and gaps["weights"] < 2 * gaps["yardstick"] < 0.5 and gaps["reloaded"] == 0


def test_t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=384, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    gaps = t5.run(transformers.T5ForConditionalGeneration(config), transformers.ByT5Tokenizer(), steps=4)
    assert gaps.loss < 1e-5 and gaps.weights < 1e-3


def test_mixup():
    model = timm.create_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=mixup.CLASSES)
    gaps = mixup.run(model, side=32, steps=5)
    assert gaps.pop("loss") < 1e-5 and max(gaps.values()) < 1e-3
