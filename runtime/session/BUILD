package(default_visibility = ["//runtime:users"])

cc_library(
    name = "device_assignment",
    srcs = [
        "choose_mesh.cc",
        "cores.cc",
        "cpu_quota.cc",
        "device_assignment.cc",
    ],
    hdrs = [
        "choose_mesh.h",
        "cores.h",
        "cpu_quota.h",
        "device_assignment.h",
    ],
    deps = [
        "//runtime/backends/common:device",
        "//runtime/backends/cpu:cpu_device",
        "//runtime/backends/cuda:backend",
        "//runtime/backends/cuda:workspace",
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/distributed/collectives:communicator",
        "//runtime/distributed/collectives:host_group",
        "//runtime/distributed/job",
        "//runtime/distributed/job:launcher",
        "//runtime/executor:sizes",
        "//runtime/plan:access",
    ],
)

cc_test(
    name = "cores_test",
    size = "small",
    srcs = ["cores_test.cc"],
    deps = [
        ":device_assignment",
        "//runtime/testing:helpers",
    ],
)

cc_library(
    name = "session",
    srcs = [
        "held_share.cc",
        "job_batches.cc",
        "job_outputs.cc",
        "memory_guard.cc",
        "rank_threads.cc",
        "rank_threads.h",
        "session.cc",
        "weights.cc",
    ],
    hdrs = [
        "held_share.h",
        "job_batches.h",
        "job_outputs.h",
        "memory_guard.h",
        "session.h",
        "weights.h",
    ],
    deps = [
        ":device_assignment",
        "//runtime/backends:host_view",
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/base:threads",
        "//runtime/distributed/job",
        "//runtime/executor",
        "//runtime/executor:batch",
        "//runtime/io:files",
        "//runtime/io:safetensors",
        "//runtime/io:tensor",
        "//runtime/memory:bin_allocator",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:effects",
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

cc_test(
    name = "mesh_session_test",
    size = "small",
    srcs = ["mesh_session_test.cc"],
    deps = [
        ":device_assignment",
        ":session",
        "//runtime/executor",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
        "//runtime/testing:programs",
    ],
)

cc_test(
    name = "job_session_test",
    size = "small",
    srcs = ["job_session_test.cc"],
    deps = [
        ":device_assignment",
        ":session",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
        "//runtime/testing:programs",
    ],
)
