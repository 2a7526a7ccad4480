"""Fine-tunes SmolLM2-135M-Instruct in bfloat16 with peft's LoRA, then generates text and saves the adapters.

`train` is a stock PyTorch loop, with the two lines that Lockstep changes marked.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import lockstep
from examples import dates
from examples.beside import Batch, Trained, compare, largest_gap

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(model: peft.PeftModel, data: list[Batch], *, stock: bool) -> list[float]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, len(data))
    model.train()
    if not stock:
        trainer = lockstep.compile(model, data[0], optimizer=optimizer, clip_norm=1.0, devices="cpu:0,cpu:1")  # Line 1.
    losses = []
    for batch in data:
        if stock:
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
        else:
            losses.append(trainer.step(batch))  # Line 2.
        scheduler.step()
    return losses


def prompt(tokenizer: Any, question: str) -> str:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))


def encode(tokenizer: Any, pairs: list[dates.Pair]) -> Batch:
    """Padded to the longest row. Only the answers count in the loss."""
    prompts = [prompt(tokenizer, question) for question, _ in pairs]
    texts = [start + answer + tokenizer.eos_token for start, (_, answer) in zip(prompts, pairs, strict=True)]
    batch = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
    starts = torch.tensor([len(tokenizer.encode(start, add_special_tokens=False)) for start in prompts])
    in_answer = (torch.arange(batch.input_ids.shape[1]) >= starts[:, None]) & batch.attention_mask.bool()
    return {**batch, "labels": batch.input_ids.where(in_answer, -100)}


def answer(model: peft.PeftModel, tokenizer: Any, pairs: list[dates.Pair]) -> list[str]:
    prompts = [prompt(tokenizer, question) for question, _ in pairs]
    batch = tokenizer(prompts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
    tokens = model.eval().generate(**batch, max_new_tokens=12, do_sample=False)  # type: ignore[no-untyped-call]
    return list(tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True))


def run(base: transformers.PreTrainedModel, tokenizer: Any, out: Path, steps: int) -> dict[str, float]:
    torch.manual_seed(0)
    batches, held_out = dates.split(steps, rows=4, held_out=8)
    data = [encode(tokenizer, pairs) for pairs in batches]
    # peft keeps the adapters in float32. Without dropout, PyTorch can be followed step by step.
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0, target_modules="all-linear")
    start = peft.get_peft_model(copy.deepcopy(base), config)
    ours, stock, precise = copy.deepcopy(start), copy.deepcopy(start), copy.deepcopy(start).float()

    gaps, _, yardstick = compare(
        start,
        Trained(ours, train(ours, data, stock=False)),
        Trained(stock, train(stock, data, stock=True)),
        Trained(precise, train(precise, data, stock=True)),
        "float32",
    )

    for name, model in ("before training", start), ("Lockstep", ours), ("PyTorch", stock):
        dates.report_answers(name, answer(model, tokenizer, held_out), held_out)
    ours.save_pretrained(str(out))
    saved = peft.PeftModel.from_pretrained(base, out)
    reloaded = largest_gap([ours(**data[0]).logits.detach()], [saved(**data[0]).logits])
    print(f"loaded from {out}, its logits are at most {reloaded:.1e} from the trained model's")
    return {**gaps._asdict(), "yardstick": yardstick.weights, "reloaded": reloaded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/lora"))
    arguments = parser.parse_args()
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    run(base, transformers.AutoTokenizer.from_pretrained(MODEL), arguments.out, steps=20)


if __name__ == "__main__":
    main()
