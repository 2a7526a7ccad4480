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
    name = "blocks",
    srcs = ["blocks.cc"],
    hdrs = ["blocks.h"],
    deps = [
        ":communicator",
        "//runtime/base:rounding",
    ],
)

cc_library(
    name = "host_group",
    srcs = [
        "collective.cc",
        "collective.h",
        "host_group.cc",
        "meeting.cc",
        "meeting.h",
        "process_bridge.cc",
        "process_bridge.h",
        "process_group.cc",
        "process_group.h",
        "reduce.cc",
        "reduce.h",
        "thread_group.cc",
        "thread_group.h",
        "thread_lane.cc",
        "thread_lane.h",
    ],
    hdrs = ["host_group.h"],
    deps = [
        ":blocks",
        ":communicator",
        "//runtime/base:rounding",
        "//runtime/base:status",
        "//runtime/base:threads",
        "//runtime/distributed/job",
        "//runtime/distributed/job:transport",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
    ],
)

cc_test(
    name = "host_group_test",
    size = "small",
    srcs = ["host_group_test.cc"],
    deps = [
        ":host_group",
        "//runtime/testing:communicators",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
    ],
)
