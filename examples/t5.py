"""Fine-tunes T5-small with the Adafactor of transformers.

`train` is a stock PyTorch loop, with the two lines that Lockstep changes marked.
"""

import copy
from typing import Any

import transformers

import lockstep
from examples import dates
from examples.beside import Batch, Gaps, Trained, compare

MODEL = "google-t5/t5-small"


def train(model: transformers.T5ForConditionalGeneration, data: list[Batch], *, stock: bool) -> list[float]:
    optimizer = transformers.Adafactor(model.parameters(), lr=3e-4, relative_step=False, scale_parameter=False)
    model.train()
    if not stock:
        trainer = lockstep.compile(model, data[0], optimizer=optimizer, devices="cpu:0,cpu:1")  # Line 1.
    losses = []
    for batch in data:
        if stock:
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        else:
            losses.append(trainer.step(batch))  # Line 2.
    return losses


def encode(tokenizer: Any, pairs: list[dates.Pair]) -> Batch:
    """The questions and the answers are each padded to their longest."""
    questions, answers = zip(*pairs, strict=True)
    batch = tokenizer(list(questions), text_target=list(answers), padding=True, return_tensors="pt")
    batch.labels[batch.labels == tokenizer.pad_token_id] = -100
    return batch  # type: ignore[no-any-return]


def answer(model: transformers.T5ForConditionalGeneration, tokenizer: Any, pairs: list[dates.Pair]) -> list[str]:
    batch = tokenizer([question for question, _ in pairs], padding=True, return_tensors="pt")
    return list(tokenizer.batch_decode(model.eval().generate(**batch, max_new_tokens=12), skip_special_tokens=True))


def run(start: transformers.T5ForConditionalGeneration, tokenizer: Any, steps: int) -> Gaps:
    batches, held_out = dates.split(steps, rows=8, held_out=32)
    data = [encode(tokenizer, pairs) for pairs in batches]
    ours, stock, precise = copy.deepcopy(start), copy.deepcopy(start), copy.deepcopy(start).double()

    gaps, _, _ = compare(
        start,
        Trained(ours, train(ours, data, stock=False)),
        Trained(stock, train(stock, data, stock=True)),
        Trained(precise, train(precise, data, stock=True)),
        "float64",
    )

    for name, model in ("before training", start), ("Lockstep", ours), ("PyTorch", stock):
        dates.report_answers(name, answer(model, tokenizer, held_out), held_out)
    return gaps


def main() -> None:
    # Without dropout, PyTorch can be followed step by step.
    model = transformers.T5ForConditionalGeneration.from_pretrained(MODEL, dropout_rate=0.0)
    run(model, transformers.AutoTokenizer.from_pretrained(MODEL), steps=20)


if __name__ == "__main__":
    main()
