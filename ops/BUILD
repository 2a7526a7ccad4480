load("//third_party:mlir.bzl", "mlir_library")
load(":family.bzl", "op_classes")

FAMILIES = [path.removesuffix(".td") for path in glob(["*.td"])]

[op_classes(name = family) for family in FAMILIES]

# One library, because each family's gradients are written in the others' terms.
mlir_library(
    name = "ops",
    srcs = glob([
        "*.cc",
        "patterns/*.cc",
    ]),
    hdrs = glob([
        "*.h",
        "patterns/*.h",
    ]),
    textual_hdrs = [family + "_classes" for family in FAMILIES],
    visibility = ["//third_party:compiler_side"],
    deps = ["//ops/core"],
)

filegroup(
    name = "definitions",
    srcs = glob(["*.td"]),
    visibility = ["//tests:__subpackages__"],
)
