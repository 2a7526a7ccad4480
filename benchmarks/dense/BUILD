cc_library(
    name = "comparisons",
    srcs = [
        "attention.cc",
        "comparison.cc",
        "convolutions.cc",
        "graph_attention.cc",
        "mkl.cc",
        "onednn.cc",
        "onednn.h",
        "products.cc",
        "shared_object.h",
        "xsmm.cc",
    ],
    hdrs = [
        "arena.h",
        "comparison.h",
        "library.h",
        "operations.h",
    ],
    linkopts = ["-ldl"],
    deps = [
        "//runtime/backends/cpu:parallel",
        "//runtime/backends/cpu/dense",
        "//runtime/backends/cpu/dense:vector_routines",
        "//runtime/base:rounding",
        "//runtime/memory:host_regions",
        "//third_party:abseil",
        "//third_party:onednn",
    ],
)

cc_binary(
    name = "dense",
    srcs = [
        "cases.cc",
        "cases.h",
        "cores.cc",
        "cores.h",
        "main.cc",
        "table.cc",
        "table.h",
    ],
    deps = [
        ":comparisons",
        "//runtime/backends/cpu:parallel",
        "//third_party:abseil",
    ],
)

cc_test(
    name = "comparison_test",
    size = "small",
    srcs = ["comparison_test.cc"],
    deps = [
        ":comparisons",
        "//runtime/backends/cpu:parallel",
        "//third_party:gtest_main",
    ],
)
