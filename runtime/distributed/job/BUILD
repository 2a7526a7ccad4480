package(default_visibility = ["//runtime:users"])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "job",
    srcs = [
        "differences.cc",
        "facts.cc",
        "job.cc",
    ],
    hdrs = [
        "differences.h",
        "facts.h",
        "job.h",
    ],
    deps = [
        ":transport",
        "//runtime/base:status",
        "//runtime/base:text",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "mpi",
    srcs = [
        "launcher.cc",
        "mpi_transport.cc",
    ],
    hdrs = [
        "launcher.h",
        "mpi_transport.h",
    ],
    linkopts = ["-ldl"],
    deps = [
        ":transport",
        "//runtime/base:status",
        "//third_party:abseil",
        "//third_party:mpi_headers",
    ],
)

cc_test(
    name = "job_test",
    size = "small",
    srcs = ["job_test.cc"],
    deps = [
        ":job",
        ":mpi",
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
