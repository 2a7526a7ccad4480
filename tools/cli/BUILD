package(default_visibility = ["//tools:__subpackages__"])

# The sources of //tools:lockstep and //tools:lockstep-compiler.
exports_files([
    "lockstep.cc",
    "lockstep_compiler.cc",
])

cc_library(
    name = "commands",
    srcs = [
        "commands.cc",
        "devices.cc",
        "devices.h",
        "inspector.cc",
    ],
    hdrs = [
        "commands.h",
        "inspector.h",
    ],
    deps = [
        "//runtime/backends/cuda:backend",
        "//runtime/base:messages",
        "//runtime/base:out_of_memory",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/distributed/job:join",
        "//runtime/plan:plan_file",
        "//runtime/plan:version",
        "//runtime/report",
        "//runtime/report:table",
        "//runtime/train:run",
        "//third_party:abseil",
        "//third_party:cli11",
    ],
)

cc_binary(
    name = "lockstep-run",
    srcs = ["lockstep_run.cc"],
    visibility = ["//visibility:public"],
    deps = [":commands"],
)

cc_test(
    name = "lockstep_run_test",
    size = "small",
    srcs = ["lockstep_run_test.cc"],
    data = [":lockstep-run"],
    deps = [
        "//runtime/io:safetensors",
        "//runtime/testing:helpers",
        "//runtime/testing:programs",
        "//runtime/train:run",
    ],
)
