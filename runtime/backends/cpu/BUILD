load("@numerics//:paths.bzl", "OPENBLAS")

config_setting(
    name = "left_out",
    define_values = {"cpu_backend": "off"},
)

alias(
    name = "cpu_device",
    actual = select({
        ":left_out": ":no_cpu",
        "//conditions:default": ":cpu",
    }),
    visibility = ["//runtime:__subpackages__"],
)

cc_library(
    name = "no_cpu",
    srcs = ["no_cpu.cc"],
    hdrs = ["cpu_device.h"],
    deps = ["//runtime/backends/common:device"],
)

cc_library(
    name = "cpu",
    srcs = [
        "bfloat16.cc",
        "bfloat16.h",
        "convolution.cc",
        "convolution.h",
        "cpu_device.cc",
        "fft.cc",
        "fft.h",
        "kernel_library.cc",
        "kernel_library.h",
        "linear_algebra.cc",
        "linear_algebra.h",
        "long_sums.cc",
        "long_sums.h",
        "onednn.cc",
        "onednn.h",
        "widen.cc",
        "widen.h",
    ],
    hdrs = ["cpu_device.h"],
    linkopts = ["-ldl"],
    deps = [
        ":lapack",
        ":parallel",
        "//runtime/backends/common:device",
        "//runtime/backends/cpu/dense",
        "//runtime/base:rounding",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/io:files",
        "//runtime/memory:host_regions",
        "//runtime/memory:region_source",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
        "//third_party:abseil",
        "//third_party:onednn",
        "@numerics//:pocketfft",
    ],
)

cc_library(
    name = "lapack",
    srcs = ["lapack.cc"],
    hdrs = ["lapack.h"],
    linkopts = ["-ldl"],
    local_defines = ['LOCKSTEP_OPENBLAS=\\"%s\\"' % OPENBLAS],
    visibility = ["//tests/cuda/doubles:__pkg__"],
    deps = ["//runtime/base:status"],
)

cc_test(
    name = "bfloat16_test",
    size = "small",
    srcs = ["bfloat16_test.cc"],
    deps = [
        ":cpu",
        "//runtime/plan:dtype",
        "//runtime/testing:helpers",
        "//third_party:onednn",
    ],
)

cc_test(
    name = "cpu_device_test",
    size = "small",
    srcs = ["cpu_device_test.cc"],
    deps = [
        ":cpu_device",
        "//runtime/backends/common:device",
        "//runtime/testing:helpers",
    ],
)

cc_library(
    name = "parallel",
    srcs = ["parallel.cc"],
    hdrs = ["parallel.h"],
    visibility = [
        "//benchmarks/dense:__pkg__",
        "//runtime/backends/cpu/dense:__pkg__",
    ],
    deps = [
        "//third_party:abseil",
        "//third_party:onednn",
    ],
)
