cc_library(
    name = "backend",
    srcs = ["no_toolkit.cc"],
    hdrs = ["backend.h"],
    visibility = ["//runtime:users"],
    deps = [
        "//runtime/collectives:communicator",
        "//runtime/device",
    ],
)
