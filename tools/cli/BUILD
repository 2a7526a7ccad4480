package(default_visibility = ["//tools:__subpackages__"])

cc_library(
    name = "errors",
    srcs = ["errors.cc"],
    hdrs = ["errors.h"],
    deps = [
        "//runtime/base:text",
        "//runtime/job:mpi",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "run",
    srcs = [
        "checkpointer.cc",
        "checkpointer.h",
        "feed.cc",
        "feed.h",
        "launch.cc",
        "launch.h",
        "metrics.cc",
        "metrics.h",
        "profile_report.cc",
        "profile_report.h",
        "progress.cc",
        "results_folder.cc",
        "results_folder.h",
        "run.cc",
        "runner.cc",
        "runner.h",
        "stop_signals.cc",
        "stop_signals.h",
    ],
    hdrs = [
        "progress.h",
        "run.h",
    ],
    deps = [
        ":errors",
        ":table",
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/checkpoint",
        "//runtime/data:cursor",
        "//runtime/data:dataset",
        "//runtime/data:output_collector",
        "//runtime/io:files",
        "//runtime/io:tensor",
        "//runtime/job",
        "//runtime/job:mpi",
        "//runtime/plan:access",
        "//runtime/plan:plan_file",
        "//runtime/plan:schema",
        "//runtime/plan:version",
        "//runtime/session",
    ],
)

cc_library(
    name = "inspect",
    srcs = [
        "devices.cc",
        "forecast.cc",
        "inspect.cc",
        "inspect_commands.cc",
        "inspect_commands.h",
    ],
    hdrs = [
        "devices.h",
        "forecast.h",
        "inspect.h",
    ],
    deps = [
        ":table",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/cuda:backend",
        "//runtime/executor",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
        "//runtime/session:layout",
    ],
)

cc_library(
    name = "commands",
    srcs = ["commands.cc"],
    hdrs = ["commands.h"],
    deps = [
        ":errors",
        ":inspect",
        ":run",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/plan:plan_file",
        "//runtime/plan:version",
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
        ":run",
        "//runtime/io:safetensors",
        "//runtime/testing:helpers",
        "//runtime/testing:programs",
    ],
)

cc_library(
    name = "table",
    srcs = ["table.cc"],
    hdrs = ["table.h"],
    deps = ["//runtime/base:text"],
)
