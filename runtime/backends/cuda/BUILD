load("@cuda//:config.bzl", "HAS_CUDA")

package(default_visibility = ["//runtime:users"])

cc_library(
    name = "workspace",
    srcs = [
        "backend.h",
        "workspace.cc",
    ],
    hdrs = ["workspace.h"],
    deps = [
        "//runtime/backends/common:device",
        "//runtime/backends/cuda/kernels",
        "//runtime/base:rounding",
        "//runtime/distributed/collectives:communicator",
        "//runtime/plan:dtype",
    ],
)

# A library apart, because a test builds these graphs with the real cuDNN.
GRAPHS = [
    "cudnn_graph.*",
    "libraries.*",
    "*.inc",
]

cc_library(
    name = "cudnn_graph",
    srcs = [
        "cudnn_graph.cc",
        "libraries.cc",
    ] if HAS_CUDA else [],
    hdrs = glob(
        GRAPHS,
        exclude = ["*.cc"],
    ),
    linkopts = ["-ldl"],
    # cuDNN's front end then opens no library but the one that we hand it.
    local_defines = [
        "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING",
        "CUDNN_FRONTEND_SKIP_JSON_LIB",
    ],
    deps = [
        ":workspace",
        "//runtime/base:status",
        "//runtime/base:text",
        "@cuda//:headers",
    ],
)

cc_library(
    name = "backend",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = GRAPHS + [
            "backend.h",
            "no_toolkit.cc",
            "workspace.*",
        ],
    ) if HAS_CUDA else ["no_toolkit.cc"],
    hdrs = ["backend.h"],
    implementation_deps = [
        ":cudnn_graph",
        "//runtime/backends/cuda/kernels:modules",
    ] if HAS_CUDA else [],
    linkopts = ["-pthread"],
    deps = [
        ":workspace",
        "//runtime/backends/common:device",
        "//runtime/base:messages",
        "//runtime/base:rounding",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/distributed/collectives:blocks",
        "//runtime/distributed/collectives:communicator",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
    ],
)
