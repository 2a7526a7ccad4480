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
        "//runtime/base:rounding",
        "//runtime/distributed/collectives:communicator",
        "//runtime/plan:dtype",
    ],
)

cc_library(
    name = "backend",
    srcs = glob(
        [
            "*.cc",
            "*.h",
            "*.inc",
        ],
        exclude = [
            "backend.h",
            "no_toolkit.cc",
            "workspace.*",
        ],
    ) if HAS_CUDA else ["no_toolkit.cc"],
    hdrs = ["backend.h"],
    implementation_deps = ["@cuda//:headers"],
    linkopts = [
        "-ldl",
        "-pthread",
    ],
    # cuDNN's front end then opens no library but the one that we hand it.
    local_defines = [
        "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING",
        "CUDNN_FRONTEND_SKIP_JSON_LIB",
    ],
    deps = [
        ":workspace",
        "//runtime/backends/common:device",
        "//runtime/base:rounding",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/distributed/collectives:communicator",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
    ],
)
