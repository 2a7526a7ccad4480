package(default_visibility = ["//runtime:users"])

cc_library(
    name = "sizes",
    srcs = ["sizes.cc"],
    hdrs = ["sizes.h"],
    deps = [
        "//runtime/base:status",
        "//runtime/plan:access",
        "//runtime/plan:schema",
    ],
)

cc_library(
    name = "batch",
    srcs = ["batch.cc"],
    hdrs = ["batch.h"],
    deps = [
        ":sizes",
        "//runtime/backends:host_view",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/io:tensor",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
    ],
)

cc_library(
    name = "executor",
    srcs = [
        "allocation_trace.cc",
        "communication.cc",
        "control_flow.cc",
        "executor.cc",
        "faults.cc",
        "input_stage.cc",
        "library_command.cc",
        "pipeline.cc",
        "predict_memory.cc",
    ],
    hdrs = [
        "allocation_trace.h",
        "executor.h",
        "faults.h",
        "input_stage.h",
        "library_command.h",
        "pipeline.h",
        "predict_memory.h",
        "profile.h",
    ],
    deps = [
        ":batch",
        ":sizes",
        "//runtime/backends/common:device",
        "//runtime/base:hash",
        "//runtime/base:rounding",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/distributed/collectives:communicator",
        "//runtime/memory:bin_allocator",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:effects",
        "//runtime/plan:schema",
    ],
)
