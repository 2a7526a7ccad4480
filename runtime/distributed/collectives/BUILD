package(default_visibility = ["//runtime:users"])

cc_library(
    name = "communicator",
    hdrs = ["communicator.h"],
    deps = [
        "//runtime/plan:access",
        "//runtime/plan:schema",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "shared_memory",
    srcs = [
        "interleave.cc",
        "interleave.h",
        "process_bridge.cc",
        "reduce.cc",
        "reduce.h",
        "shared_memory.cc",
    ],
    hdrs = [
        "process_bridge.h",
        "shared_memory.h",
    ],
    deps = [
        ":communicator",
        "//runtime/base:status",
        "//runtime/base:threads",
        "//runtime/distributed/job",
        "//runtime/distributed/job:transport",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
    ],
)

cc_test(
    name = "shared_memory_test",
    size = "small",
    srcs = ["shared_memory_test.cc"],
    deps = [
        ":shared_memory",
        "//runtime/testing:helpers",
    ],
)

cc_test(
    name = "process_bridge_test",
    size = "small",
    srcs = ["process_bridge_test.cc"],
    deps = [
        ":shared_memory",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
    ],
)
