"""A small task for language models: to write a date such as 2019-03-07 as 7 March 2019."""

import datetime
import random

# A question and its answer.
Pair = tuple[str, str]


def split(steps: int, rows: int, held_out: int) -> tuple[list[list[Pair]], list[Pair]]:
    """A batch for each step, and other dates to test on."""
    days = random.Random(0).sample(range(40_000), held_out + steps * rows)
    dates = [datetime.date(1920, 1, 1) + datetime.timedelta(day) for day in days]
    pairs = [(f"Spell out {date}", f"{date.day} {date:%B} {date.year}") for date in dates]
    return [pairs[start : start + rows] for start in range(held_out, len(pairs), rows)], pairs[:held_out]


def report_answers(name: str, answers: list[str], pairs: list[Pair]) -> None:
    right = sum(answer == expected for answer, (_, expected) in zip(answers, pairs, strict=True))
    print(f"{name}: {right} of {len(pairs)} answers are right; to '{pairs[0][0]}' it says {answers[0]!r}", flush=True)
