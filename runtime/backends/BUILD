package(default_visibility = ["//runtime:users"])

cc_library(
    name = "host_view",
    srcs = ["host_view.cc"],
    hdrs = ["host_view.h"],
    deps = [
        "//runtime/backends/cuda:backend",
        "//runtime/base:status",
        "//runtime/io:tensor",
    ],
)
