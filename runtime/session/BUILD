package(default_visibility = ["//runtime:users"])

cc_library(
    name = "layout",
    srcs = ["layout.cc"],
    hdrs = ["layout.h"],
    deps = [
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/base:threads",
        "//runtime/cpu:cpu_device",
        "//runtime/device",
        "//runtime/executor:sizes",
    ],
)

cc_library(
    name = "session",
    srcs = [
        "rank_threads.cc",
        "rank_threads.h",
        "session.cc",
        "weights.cc",
    ],
    hdrs = [
        "session.h",
        "weights.h",
    ],
    deps = [
        ":layout",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/base:threads",
        "//runtime/collectives:shared_memory",
        "//runtime/executor",
        "//runtime/io:safetensors",
        "//runtime/io:tensor",
        "//runtime/memory:bin_allocator",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:plan_file",
    ],
)

cc_test(
    name = "session_test",
    size = "small",
    srcs = ["session_test.cc"],
    deps = [
        ":session",
        "//runtime/executor",
        "//runtime/io:safetensors",
        "//runtime/testing:helpers",
        "//runtime/testing:programs",
    ],
)
