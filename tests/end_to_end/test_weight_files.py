"""The forms that --weights takes."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.harness import Exported, Results, lockstep


def small_gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval()


class Scorer:
    """An evaluation plan, and one batch for it."""

    def __init__(self, folder):
        tokens = torch.randint(32, (3, 5))
        self.batch = {"input_ids": tokens, "labels": tokens.clone()}
        self.exported = Exported(folder, small_gpt2(), self.batch)
        self.plan, self.data = self.exported.compile(eval=True), self.exported.write([self.batch])

    def loss(self, weights):
        return self.exported.run(self.plan, self.data, weights=weights).losses[0]

    def refusal(self, weights):
        return self.exported.refused_run(self.plan, self.data, weights=weights)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return Scorer(tmp_path_factory.mktemp("scorer"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_saved_folder(scorer, tmp_path, dtype):
    model = small_gpt2().to(dtype)
    model.save_pretrained(tmp_path)
    assert scorer.loss(tmp_path) == pytest.approx(model.float()(**scorer.batch).loss.item(), rel=1e-5)


def test_shards(scorer, tmp_path):
    model, saved = small_gpt2(), tmp_path / "saved"
    model.save_pretrained(saved, max_shard_size="5KB")
    shards, loss = sorted(saved.glob("*.safetensors")), model(**scorer.batch).loss.item()
    assert len(shards) > 2
    for weights in saved, saved / "model.safetensors.index.json", shards[1], shards:
        assert scorer.loss(weights) == pytest.approx(loss, rel=1e-5)
    for words in [scorer.plan, "--weights", *shards], ["--weights", saved, scorer.plan]:
        lockstep("run", *words, "--data", scorer.data, "--out", out := scorer.exported.new_path("out"))
        assert Results(out).losses == [pytest.approx(loss, rel=1e-5)]
    shards[1].unlink()
    assert shards[1].name in scorer.refusal(saved)


def test_unused_weights_may_be_of_any_type(scorer, tmp_path):
    model = small_gpt2()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    save_file(weights | {"phases": torch.ones(2, dtype=torch.complex64)}, tmp_path / "weights.safetensors")
    assert scorer.loss(tmp_path) == pytest.approx(model(**scorer.batch).loss.item(), rel=1e-5)


def test_what_is_refused(scorer, tmp_path):
    assert "holds no .safetensors file" in scorer.refusal(tmp_path)
    weights = {name: weight.clone() for name, weight in small_gpt2().state_dict().items()}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    for path in tmp_path, tmp_path / "pytorch_model.bin":
        assert "pytorch_model.bin is a pickle" in scorer.refusal(path)
    (tmp_path / "config.json").write_text("[]")
    assert "config.json is no index" in scorer.refusal(tmp_path / "config.json")
    files = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for file in files:
        save_file(weights, file)
    assert "several sets of weights" in scorer.refusal(tmp_path)
    assert "is in both" in scorer.refusal(files)
