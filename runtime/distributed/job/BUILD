package(default_visibility = ["//runtime:users"])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "job",
    srcs = [
        "channel.cc",
        "differences.cc",
        "facts.cc",
        "job.cc",
        "membership.cc",
        "network.cc",
        "pipe.cc",
    ],
    hdrs = [
        "channel.h",
        "differences.h",
        "facts.h",
        "job.h",
        "membership.h",
        "network.h",
        "pipe.h",
        "wait.h",
    ],
    deps = [
        ":transport",
        "//runtime/base:status",
        "//runtime/base:text",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "launcher",
    srcs = ["launcher.cc"],
    hdrs = ["launcher.h"],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "mpi_abi",
    hdrs = ["mpi_abi.h"],
    visibility = ["//tests/mpi:__pkg__"],
)

cc_library(
    name = "mpi",
    srcs = [
        "mpi_library.cc",
        "mpi_library.h",
        "mpi_transport.cc",
    ],
    hdrs = ["mpi_transport.h"],
    linkopts = ["-ldl"],
    deps = [
        ":launcher",
        ":mpi_abi",
        ":transport",
        "//runtime/base:status",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "queued_transport",
    srcs = ["queued_transport.cc"],
    hdrs = ["queued_transport.h"],
    deps = [
        ":transport",
        "//runtime/base:status",
    ],
)

cc_test(
    name = "job_test",
    size = "small",
    srcs = ["job_test.cc"],
    deps = [
        ":job",
        ":launcher",
        ":queued_transport",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
    ],
)

cc_library(
    name = "join",
    srcs = ["join.cc"],
    hdrs = ["join.h"],
    deps = [
        ":job",
        ":mpi",
        "//runtime/base:messages",
    ],
)
