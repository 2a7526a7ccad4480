"""Seeded random PyTorch programs of layers, ops, views, in-place writes, reductions, loops and branches.

A program grows a statement at a time. A candidate stays if eager PyTorch can run and differentiate it
at several shapes, so the generator needs no shape rules of its own.
"""

import random

import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan

import lockstep
from lockstep._control import own_control_flow
from tests.fuzz.layers import VOCABULARY, WIDTH, make_layers

# Rows and lengths. The first is the export's example.
SHAPES = [(5, 7), (3, 6), (1, 9), (2, 1)]

# $a and $b are earlier tensors, $d and $e axes of $a, $k a small number and $keep a boolean.
POINTWISE = [
    *(f"$a {op} $b" for op in "+-*"),
    *(f"$a.{name}()" for name in ("tanh", "sin", "abs", "relu", "sigmoid", "neg", "detach", "clone")),
    "$a / ($b * $b + 1)",
    "torch.maximum($a, $b)",
    "torch.where($a > 0.2, $a, $b)",
    "$a.clamp(-0.5, 0.7)",
    "$a.masked_fill($b < -0.3, 0.5)",
    "F.gelu($a)",
    "$a + $b.size(-1)",
    "$a * torch.arange($a.size(-1))",
    "torch.ones_like($a) * $k",
]
VIEWS = [
    "$a.transpose($d, $e)",
    "$a.movedim($d, $e)",
    "$a.unsqueeze($d)",
    "$a.flatten($d, $e).clone()",
    "$a.view($a.size(0) * $a.size(1), *$a.shape[2:])",
    "$a.view(*$a.shape[:-1], 2, 2)",
    "$a.unsqueeze($d).expand(*$a.shape[:$d], $k, *$a.shape[$d:])",
    "$a.select($d, -1)",
    "$a.narrow($d, 0, 1)",
    "$a[..., 1:]",
    "$a[..., ::2]",
    "$a[:, :$k]",
    "$a[:-1]",
    "$a.flip($d)",
    "$a.unfold($d, 2, $k)",
    "torch.cat([$a, $b], $d)",
    "torch.stack([$a, $b], $d)",
    "F.pad($a, ($k, 1), value=0.25)",
    "$a.roll($k, $d)",
    "$a.repeat(*[1] * ($a.dim() - 1), 2)",
    "$a.tril()",
]
REDUCTIONS = [
    *(f"$a.{name}($d, keepdim=$keep)" for name in ("sum", "mean", "amax", "amin", "logsumexp")),
    "$a.sum(($d, $e), keepdim=$keep)",
    "$a.max($d, keepdim=$keep)[0]",
    "$a.tanh().prod($d)",
    "$a.mean()",
    "$a - $a.mean($d, keepdim=True)",
    "$a.var($d, correction=0)",
    "$a.softmax($d)",
    "$a.log_softmax($d)",
    "$a.cumsum($d)",
    "$a.sort(dim=$d, stable=True)[0]",
    "$a @ $b",
    "$a @ $b.transpose(-1, -2)",
    "$a.transpose(-1, -2) @ $b",
    "F.layer_norm($a, (4,), eps=0.1)",
    "$a.gather($d, $b.argmax($d, keepdim=True))",
    "self.table[ids]",
    "$a[..., ids[:, 0] % 2 - 1]",
    "torch.zeros_like($a).scatter_add($d, $a.argmin($d, keepdim=True), $a)",
    "$a[$a > 0.1].sum()",
    "$a[ids[:, 0] > 1].tanh().sum(0)",
    "F.conv1d($a.transpose(1, 2), self.filter, padding=1, stride=$k).transpose(1, 2)",
    "F.max_pool1d($a.transpose(1, 2), 3, $k, 1)",
]
LAYERS = [
    "self.mlp($a)",
    "$a + self.mlp(self.norm($a))",
    "self.mlp[0]($a)[..., $k : $k + 4]",
    "$a + self.gated($a)",
    "self.experts($a)",
    "self.attend($a, causal=$keep, written_out=$k == 1)",
    "$a + self.attend(self.norm($a), causal=$keep, written_out=$k == 1)",
    "self.grouped($a, $a, repeated=$keep)",
    "self.grouped($a, $b, repeated=$keep)",
    "self.convolve($a, dilation=$k)",
    "$a + self.convolve($a, dilation=$k)",
    "$a + self.embed(tokens)",
    "$a * self.embed(torch.arange($a.size(1)) % 7)",
    "F.cross_entropy(F.linear($a, self.embed.weight).flatten(0, 1), tokens.flatten(), ignore_index=$k)",
    "F.cross_entropy(self.mlp[0]($a).transpose(1, 2), tokens, reduction='none', label_smoothing=0.1 * $keep)",
]
WRITES = [
    "$a.mul_(0.5)",
    "$a.add_($b.clone())",
    "$a.copy_($b.clone())",
    "$a.relu_()",
    "$a.masked_fill_($b > 0.4, -1.0)",
    "$a[..., ::2].mul_(-2)",
    "$a.select($d, 0).add_(1)",
    "$a.transpose($d, $e)[..., 1:].zero_()",
    "self.seen.add_($a.detach().sum(tuple(range($a.dim() - 1))))",
]
# $f and $g are expressions in a body. They may read its carry $c and its slice $s, and anything from outside.
CONTROL = [
    "lockstep.scan(lambda $c, $s: (like($c, $f), $g), $a.select($d, 0), $a.movedim($d, 0))[$keep]",
    "lockstep.scan(lambda $c, $s: (like($c, $c @ self.weight + $f), $g), "
    "torch.zeros_like(z), x.transpose(0, 1))[$keep]",
    "lockstep.scan(lambda $c, $s: (like($c, $s @ self.weight + $f), $c @ self.weight), z, x.movedim(1, 0))[$keep]",
    "lockstep.scan(lambda p, $s: (lambda $c: ((p[1], like($c, $f)), $g))(p[0]), ($a, $a * 2), self.table)[0][$keep]",
    "scan(lambda $c, $s: (like($c, $f), $g), $a, $b, reverse=True)[$keep]",
    "cond($b.mean() > 0.05, lambda $c, $s: like($c, $f), lambda $c, $s: like($c, $g), ($a, $b))",
    "cond(ids.sum() % 2 == 0, lambda $c, $s: $f, lambda $c, $s: $g, ($a, $b))",
    "torch.while_loop(lambda i, $c, $s: i < ids.sum() % 4, "
    "lambda i, $c, $s: (i + 1, like($c, $f), $s), (0, $a, $b))[1]",
    "torch.while_loop(lambda i, $c, $s: (i < 3) & ($c.sum() > -0.05), "
    "lambda i, $c, $s: (i + 1, like($c, $f), like($s, $g)), (torch.tensor(0), $a, $b))[1 + $keep]",
]
GIVEN = ["x", "z", "self.weight", "self.bias", "self.seen.clone()"]


def like(carry, value):
    result = (carry * 0.5 + value).tanh()
    if result.shape != carry.shape or result.dtype != carry.dtype:
        raise ValueError("a carry must keep its shape")
    return result


def cond_trying_both(predicate, taken, otherwise, operands):
    sides = taken(*operands), otherwise(*operands)
    if (sides[0].shape, sides[0].dtype) != (sides[1].shape, sides[1].dtype):
        raise ValueError("the branches must give one shape")
    return sides[0] + sides[1]


class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in ("weight", (WIDTH, WIDTH)), ("bias", (WIDTH,)), ("table", (5, WIDTH)):
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape) * 0.5))
        self.filter = torch.nn.Parameter(torch.randn(WIDTH, WIDTH, 3) * 0.3)
        self.register_buffer("seen", torch.randn(WIDTH))
        for name, layer in make_layers().items():
            self.add_module(name, layer)
        self.statements = ["x * self.bias", "z @ self.weight"]

    def source(self):
        return "\n".join(f"v{i} = {statement}" for i, statement in enumerate(self.statements))

    def values(self, x, z, ids, tokens, cond=torch.cond):
        scope = {"torch": torch, "F": F, "self": self, "x": x, "z": z, "ids": ids, "tokens": tokens}
        scope |= {"lockstep": lockstep, "scan": scan, "cond": cond, "like": like}
        with own_control_flow():
            exec(self.source(), scope)
        return [scope[f"v{i}"] for i in range(len(self.statements))]

    def forward(self, x, z, ids, tokens):
        loss = 0
        for value in self.values(x, z, ids, tokens):
            # Each place has its own weight, so that a misplaced element shows.
            weights = torch.arange(value.numel(), dtype=value.dtype).view(value.shape).cos()
            loss = loss + (value.tanh() * weights).sum()
        return loss


def make_batch(rows, length, dtype):
    return {
        "x": torch.randn(rows, length, WIDTH, dtype=dtype),
        "z": torch.randn(rows, WIDTH, dtype=dtype),
        "ids": torch.randint(5, (rows, 3)),
        "tokens": torch.randint(VOCABULARY, (rows, length)),
    }


def runs(program, batches):
    seen = program.seen.clone()
    try:
        for batch in batches:
            last = program.values(**batch, cond=cond_trying_both)[-1]
            loss = program(**batch)
            if last.dim() > 5 or last.numel() > 20_000 or not last.is_floating_point() or not loss.isfinite():
                return False
            if not program.seen.isfinite().all():
                return False
            if not all(g is None or g.isfinite().all() for g in gradients(loss, program)):
                return False
        return True
    except (RuntimeError, IndexError, ValueError, TypeError, lockstep.Error):
        return False
    finally:
        program.seen = seen


def gradients(loss, program):
    return torch.autograd.grad(loss, list(program.parameters()), allow_unused=True)


def filled(rng, template, fields):
    for field, value in ({"$keep": rng.random() < 0.5, "$k": rng.randint(1, 3)} | fields).items():
        template = template.replace(field, str(value))
    return template


def with_bodies(rng, template, names, depth=0):
    """A body may hold a further loop or branch."""
    own = {"$c": f"c{depth}", "$s": f"s{depth}"}

    def operand():
        return rng.choice([*own.values()] if rng.random() < 0.6 else names + GIVEN)

    def expression():
        inner = rng.choice(rng.choices([POINTWISE, VIEWS, REDUCTIONS, LAYERS, CONTROL], [6, 1, 4, 2, depth < 2])[0])
        if inner in CONTROL:
            inner = with_bodies(rng, inner, [*names, *own.values()], depth + 1)
        inner = filled(rng, inner, {"$a": operand(), "$b": operand(), "$d": rng.randrange(2), "$e": rng.randrange(2)})
        writes = f", self.seen.add_({own['$c']}.detach().tanh().sum() / 9)" * (rng.random() < 0.1)
        return f"({inner}{writes},)[0]"

    return filled(rng, template, own | {"$f": expression(), "$g": expression()})


def propose(rng, ranks, dtype, kind):
    names = [f"v{i}" for i in range(len(ranks))]
    template = rng.choice(kind)
    if kind is CONTROL:
        template = with_bodies(rng, template, names)
    if "conv" in template and dtype != torch.float32:
        return None
    a = rng.choice(names[-4:] if rng.random() < 0.7 else names)
    rank = ranks[names.index(a)]
    if rank == 0 and ("$d" in template or "$a[" in template):
        return None
    d, e = (rng.randrange(max(rank, 1)) for _ in range(2))
    return filled(rng, template, {"$a": a, "$b": rng.choice(names + GIVEN), "$d": d, "$e": e})


def generate(seed):
    """A program, and its batches. Odd seeds compute in float32, and even ones in float64."""
    rng, dtype = random.Random(seed), torch.float32 if seed % 2 else torch.float64
    torch.manual_seed(seed)
    program = Program().to(dtype)
    batches = [make_batch(rows, length, dtype) for rows, length in SHAPES]
    ranks, wanted = [3, 2], rng.randint(6, 12)
    layers = rng.sample(range(2, wanted), rng.randint(1, 3))
    control = rng.randrange(2, wanted + 2)  # the place of a loop or a branch, which most programs have
    while len(ranks) < wanted:
        kind = rng.choices([POINTWISE, VIEWS, REDUCTIONS, WRITES, CONTROL], [3, 4, 4, 2, 1])[0]
        kind = LAYERS if len(ranks) in layers else CONTROL if len(ranks) == control else kind
        statement = propose(rng, ranks, dtype, kind)
        if statement is None:
            continue
        program.statements.append(statement)
        if runs(program, batches):
            seen = program.seen.clone()
            ranks.append(program.values(**batches[0])[-1].dim())
            program.seen = seen
        else:
            program.statements.pop()
    empty = make_batch(2, 0, dtype)
    return program, batches + [empty] * runs(program, [empty])
