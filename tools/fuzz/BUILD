load("//third_party:mlir.bzl", "mlir_library")

cc_library(
    name = "scratch",
    hdrs = ["scratch.h"],
)

cc_library(
    name = "runtime_readers",
    srcs = ["runtime_readers.cc"],
    deps = [
        ":scratch",
        "//runtime/checkpoint",
        "//runtime/io:safetensors",
        "//runtime/plan:plan_file",
        "//runtime/report",
        "//runtime/report:profile_report",
    ],
    alwayslink = True,
)

mlir_library(
    name = "compiler_readers",
    srcs = ["compiler_readers.cc"],
    deps = [
        ":scratch",
        "//compiler/driver",
        "//third_party:zip",
    ],
    alwayslink = True,
)

# tools/fuzz/run builds these with --config=fuzz.
[cc_binary(
    name = "fuzz_" + side,
    linkopts = ["-fsanitize=address,undefined,fuzzer"],
    tags = ["manual"],
    deps = [":%s_readers" % side],
) for side in [
    "compiler",
    "runtime",
]]
