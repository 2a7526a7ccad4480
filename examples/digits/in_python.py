"""Trains the digit reader from a DataLoader, on two devices, and scores it on held-out rows."""

import torch
from prepare import DigitReader, read_digits
from torch.utils.data import DataLoader, TensorDataset

import lockstep

torch.manual_seed(0)
train, held_out = (TensorDataset(*map(torch.from_numpy, part.values())) for part in read_digits())
loader = DataLoader(train, batch_size=64, shuffle=True)

trainer = lockstep.compile(
    DigitReader(), next(iter(loader)), devices="cpu:0,cpu:1", optimizer="adamw", weight_decay=0.05
)
for epoch in range(20):
    losses = [trainer.step(batch) for batch in loader]
    print(f"epoch {epoch + 1}: loss {sum(losses) / len(losses):.4f}")
print(f"accuracy: {trainer.evaluate(held_out.tensors)['accuracy']:.4f}")
