load("//third_party:mlir.bzl", "mlir_library")

package(default_visibility = [
    "//compiler:__subpackages__",
    "//tests/cuda:__subpackages__",
    "//tools:__pkg__",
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
        "buffer_uses.cc",
        "buffer_uses.h",
        "diagnostics.cc",
        "pipeline.cc",
        "plan_writer.cc",
        "size_table.cc",
        "size_table.h",
    ],
    hdrs = [
        "diagnostics.h",
        "pipeline.h",
        "plan_writer.h",
    ],
    deps = [
        ":model",
        ":modes",
        "//compiler/codegen/cpu",
        "//compiler/codegen/cuda",
        "//ops",
        "//passes",
        "//runtime/plan:schema",
    ],
)
