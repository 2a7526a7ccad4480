load("@cuda//:config.bzl", "HAS_CUDA")
load("//third_party:mlir.bzl", "mlir_library")

cc_library(
    name = "libdevice",
    srcs = ["libdevice.cc"],
    hdrs = ["libdevice.h"],
    additional_compiler_inputs = ["@cuda//:libdevice"] if HAS_CUDA else [],
    copts = ["-DLOCKSTEP_LIBDEVICE=$(location @cuda//:libdevice)"] if HAS_CUDA else [],
)

mlir_library(
    name = "cuda",
    srcs = glob(
        ["*.cc"],
        exclude = ["libdevice.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["libdevice.h"],
    ),
    visibility = ["//compiler:__pkg__"],
    deps = [
        ":libdevice",
        "//compiler/codegen/common",
        "//ops",
        "//ops/kernel",
        "//passes",
    ],
)
