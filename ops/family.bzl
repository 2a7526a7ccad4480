"""The build rule for one family of ops."""

load("//third_party:mlir.bzl", "tablegen")

def op_classes(name):
    """Generates NAME.h.inc and NAME.cc.inc from NAME.td."""
    tablegen(
        name = name + "_classes",
        src = name + ".td",
        outs = {
            name + ".cc.inc": "-gen-op-defs",
            name + ".h.inc": "-gen-op-decls",
        },
        includes = [
            "//ops/core:base.td",
            "//ops/core:interfaces.td",
        ],
    )
