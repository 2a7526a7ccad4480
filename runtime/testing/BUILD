package(
    default_testonly = True,
    default_visibility = ["//runtime:users"],
)

cc_library(
    name = "helpers",
    hdrs = ["helpers.h"],
    deps = [
        "//runtime/io:tensor",
        "//third_party:abseil",
        "//third_party:gtest_main",
    ],
)

cc_binary(
    name = "libkernels.so",
    srcs = ["kernels.cc"],
    linkshared = True,
)

cc_library(
    name = "programs",
    srcs = [
        "builder.h",
        "mesh_programs.cc",
        "programs.cc",
    ],
    hdrs = ["programs.h"],
    data = [":libkernels.so"],
    deps = [
        "//runtime/base:status",
        "//runtime/io:files",
        "//runtime/io:tensor",
        "//runtime/plan:plan_file",
    ],
)

cc_library(
    name = "jobs",
    srcs = ["jobs.cc"],
    hdrs = ["jobs.h"],
    linkopts = ["-pthread"],
    deps = ["//runtime/distributed/job"],
)

cc_library(
    name = "communicators",
    srcs = ["communicators.cc"],
    hdrs = ["communicators.h"],
    deps = [
        ":helpers",
        "//runtime/distributed/collectives:communicator",
    ],
)
