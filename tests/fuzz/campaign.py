"""Trains random programs on random meshes with random splits, and compares with PyTorch.

tools/python -m tests.fuzz.campaign FIRST_SEED COUNT
"""

import collections
import copy
import random
import re
import sys
import tempfile
import warnings

import torch

from tests import harness
from tests.fuzz.layouts import choose_layout
from tests.fuzz.programs import generate

LR = 0.01
DECAY = 0.1  # which tells a gradient of zeros from none
# By the program's type, against PyTorch in the same type. It is a share of each loss, and of each tensor's update.
TOLERANCE = {torch.float32: 5e-4, torch.float64: 1e-9}


def choose_update(rng):
    """Momentum gives ZeRO a state to divide, and clipping needs the norm of all the parts of all the gradients."""
    return rng.choice([{}, {"momentum": 0.5}, {"momentum": 0.5, "clip_norm": 8}])


def train_eagerly(program, batches, momentum=0, clip_norm=None):
    program = copy.deepcopy(program)
    optimizer, losses = torch.optim.SGD(program.parameters(), LR, momentum, weight_decay=DECAY), []
    for batch in batches:
        optimizer.zero_grad()
        loss = program(**batch)
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(program.parameters(), clip_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses, program.state_dict()


def assert_same_numbers(results, program, batches, update):
    losses, state = train_eagerly(program, batches, **update)
    tolerance, rounding = TOLERANCE[program.seen.dtype], 8 * torch.finfo(program.seen.dtype).eps
    # A loss is a sum of terms of about 1, which may cancel.
    torch.testing.assert_close(results.losses, losses, rtol=tolerance, atol=tolerance)
    weights = results.weights
    for name, start in program.state_dict().items():
        error, moved = (weights[name] - state[name]).abs().max(), (state[name] - start).abs().max()
        limit = tolerance * moved + rounding * state[name].abs().max()
        assert error <= limit, f"{name} is off by {error}, and moved {moved}"


def compile_plan(model, recipe):
    """Without micro-batches if the rows meet too often for them, which the compiler must say."""
    try:
        return model.compile(**recipe)
    except AssertionError as error:
        if "micro-batches cannot give the whole batch's result" not in str(error):
            raise
    return model.compile(**{key: value for key, value in recipe.items() if key != "micro_batch"})


def check(seed, folder):
    """Returns "passed", or why the program could not be tried in full. Raises if Lockstep is wrong."""
    program, batches = generate(seed)
    rng = random.Random(seed)
    layout, update = choose_layout(rng, program), choose_update(rng)
    layout.recipe |= {"lr": LR, "weight_decay": DECAY, "cpu": rng.choice(["host", "host", "portable"])} | update
    try:
        model = harness.Exported(folder, copy.deepcopy(program), batches[0], {"x": (0, 1), "tokens": (0, 1)})
    except Exception as error:
        return f"torch.export refused it, with {type(error).__name__}"
    dropped, context = 0, f"seed {seed}:\n{layout}\n{program.source()}\n"
    try:
        plan = compile_plan(model, layout.recipe)
        while True:
            out = model.new_path("out")
            options = harness.flags({"data": model.write(batches), "out": out, **layout.run})
            done = harness.lockstep("run", plan, *options, check=False)
            if done.returncode == 0:
                break
            # A later batch may break a condition of the export. That is an answer, not a wrong number.
            refused = re.search(r"error: step ([2-9]) .*the model needs", done.stderr)
            assert done.returncode == 1 and refused, done.stderr
            del batches[int(refused[1]) - 1]
            dropped += 1
        assert_same_numbers(harness.Results(out), program, batches, update)
    except AssertionError as error:
        # PyTorch leaves the result of such a write undefined, and checks for only some of them.
        if re.search("unfold|expand", context) and "elements share memory" in str(error):
            return "refused, as it writes to a view whose elements overlap"
        if re.search(r"v\d+ = self\.seen\.add_", context) and "a tensor that its loop carries" in str(error):
            return "refused, as a loop writes to its own carry"
        raise AssertionError(context + str(error)) from None
    return f"passed, but a stated condition refused {dropped} of its batches" if dropped else "passed"


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    outcomes = collections.Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes[check(seed, folder)] += 1
            except AssertionError as error:
                outcomes["failed"] += 1
                print(error, end="\n\n", flush=True)
    for outcome, times in outcomes.most_common():
        print(f"{times:6} {outcome}")
    return 1 if outcomes["failed"] or not any(outcome.startswith("passed") for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
