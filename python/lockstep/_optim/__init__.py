"""Trains with the user's own torch.optim.Optimizer.

graph       the pure graph of an update, and how two of them merge
symbols     the tensors and numbers that stand for real ones
tracer      one run of `step` on those
tables      where an optimiser keeps what it knows, and the layout of that
update      all the ways that `step` can go, as one graph
serialize   that graph for the compiler
binding     what goes to a plan before each step, and what comes back
snapshot    the optimiser in a checkpoint
"""
