"""Fine-tunes DistilGPT2 on a text file, and saves it for transformers."""

import argparse
import copy
from pathlib import Path

import torch
import transformers
from torch import Tensor

import lockstep
from examples.beside import Batch, eager_step, largest_gap, report


def run(
    model: transformers.PreTrainedModel, tokens: Tensor, out: Path, steps: int, length: int = 64
) -> dict[str, float]:
    torch.manual_seed(0)
    model.eval().config.use_cache = False  # Without dropout, PyTorch can be followed step by step.
    windows = tokens.unfold(0, min(length, len(tokens)), 1)
    data: list[Batch] = [
        dict.fromkeys(["input_ids", "labels"], windows[torch.randint(len(windows), (4,))]) for _ in range(steps)
    ]

    trainer = lockstep.compile(
        model, data[0], devices="cpu:0,cpu:1", optimizer="adamw", lr=5e-5, weight_decay=0.01, clip_norm=1.0
    )
    losses = [trainer.step(batch) for batch in data]

    eager = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(eager.parameters(), lr=5e-5, weight_decay=0.01)
    gap = report("fine-tuning", losses, [eager_step(eager, optimizer, batch, clip_norm=1.0) for batch in data])

    model.load_state_dict(trainer.state_dict())
    model.config.use_cache = True
    model.save_pretrained(out)
    saved = transformers.AutoModelForCausalLM.from_pretrained(out)
    model.config.use_cache = False
    reloaded = largest_gap([trainer.evaluate(data[0]).logits], [saved(data[0]["input_ids"]).logits])
    print(f"loaded from {out}, its logits are at most {reloaded:.1e} from the trainer's")
    return {"loss": gap, "reloaded": reloaded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out/distilgpt2"))
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 or arguments.steps < 1:
        parser.error("there must be two tokens of text, and one step")
    run(
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        tokens,
        arguments.out,
        arguments.steps,
    )
    tokenizer.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
