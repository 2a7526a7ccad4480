load("//third_party:mlir.bzl", "mlir_library")

# One library, because several passes end by running `simplify`.
mlir_library(
    name = "passes",
    srcs = glob(
        ["**/*.cc"],
        exclude = ["**/*_test.cc"],
    ),
    hdrs = glob(["**/*.h"]),
    visibility = [
        "//compiler:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//ops",
        "//ops/kernel",
        "//third_party:toml",
    ],
)

mlir_library(
    name = "reverse_mode_cases",
    testonly = True,
    srcs = ["autodiff/reverse_mode_test.cc"],
    deps = [":passes"],
    alwayslink = True,
)

cc_test(
    name = "reverse_mode_test",
    size = "small",
    deps = [
        ":reverse_mode_cases",
        "//third_party:gtest_main",
    ],
)

filegroup(
    name = "sources",
    srcs = glob([
        "**/*.cc",
        "**/*.h",
    ]),
    visibility = ["//tests:__subpackages__"],
)
