load("//third_party:mlir.bzl", "mlir_library")

package(default_visibility = [
    "//compiler:__subpackages__",
    "//tests/cuda:__subpackages__",
    "//tools:__subpackages__",
])

mlir_library(
    name = "model",
    hdrs = ["model.h"],
)

mlir_library(
    name = "modes",
    srcs = ["modes.cc"],
    hdrs = ["modes.h"],
    deps = ["//ops"],
)

mlir_library(
    name = "compiler",
    srcs = [
        "diagnostics.cc",
        "pipeline.cc",
        "printing.cc",
    ],
    hdrs = [
        "diagnostics.h",
        "pipeline.h",
        "printing.h",
    ],
    deps = [
        ":model",
        ":modes",
        "//compiler/codegen/cpu",
        "//compiler/codegen/cuda",
        "//compiler/plan",
        "//ops",
        "//passes",
        "//runtime/plan:schema",
    ],
)
