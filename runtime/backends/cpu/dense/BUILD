package(default_visibility = [
    "//benchmarks/dense:__pkg__",
    "//runtime/backends/cpu:__pkg__",
])

# No vector crosses from one file to another, so their calling convention does not matter.
COPTS = [
    "-Wno-psabi",
    "-O3",
    "-ffp-contract=fast",
]

cc_library(
    name = "vector_routines",
    hdrs = [
        "routines.h",
        "vector_depthwise.h",
        "vector_products.h",
        "vector_routines.h",
        "vector_softmax.h",
        "vector_sparse.h",
        "vector_winograd.h",
        "vectors.h",
    ],
    deps = ["//runtime/backends/common:dropout"],
)

[cc_library(
    name = name,
    srcs = [name + ".cc"],
    copts = COPTS + flags,
    deps = [":vector_routines"],
    alwayslink = True,
) for name, flags in [
    ("portable", []),
    (
        "avx2",
        [
            "-mavx2",
            "-mfma",
            "-mprfchw",
        ],
    ),
    (
        "avx512",
        [
            "-mavx512f",
            "-mfma",
            "-mprfchw",
            "-mprefer-vector-width=512",
        ],
    ),
]]

cc_library(
    name = "dense",
    srcs = [
        "attention.cc",
        "depthwise.cc",
        "division.h",
        "gemm.cc",
        "gemm.h",
        "matmul.cc",
        "packed_matmul.cc",
        "partials.cc",
        "partials.h",
        "sparse_gemm.cc",
        "sparse_gemm.h",
        "unfolded.cc",
        "winograd.cc",
        "winograd.h",
        "winograd_convolution.cc",
        "winograd_filter_gradient.cc",
        "zeros.cc",
        "zeros.h",
    ],
    hdrs = ["calls.h"],
    deps = [
        ":avx2",
        ":avx512",
        ":portable",
        ":vector_routines",
        "//runtime/backends/common:device",
        "//runtime/backends/common:dropout",
        "//runtime/backends/cpu:parallel",
        "//runtime/base:rounding",
    ],
)

cc_test(
    name = "dense_test",
    size = "small",
    srcs = ["dense_test.cc"],
    copts = ["-Wno-psabi"],
    deps = [
        ":dense",
        ":vector_routines",
        "//runtime/testing:helpers",
    ],
)
