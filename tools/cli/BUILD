package(default_visibility = ["//tools:__subpackages__"])

# The parts of the report's page. Each becomes a string literal.
PAGE = {
    "script": [
        "elements.js",
        "graph.js",
        "passes.js",
        "memory.js",
        "main.js",
    ],
    "skeleton": ["skeleton.html"],
    "style": ["style.css"],
}

[genrule(
    name = name + "_literal",
    srcs = ["page/" + file for file in files],
    outs = [name + ".inc"],
    cmd = """{ printf 'R"page('; cat $(SRCS); echo ')page"'; } >$@""",
) for name, files in PAGE.items()]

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
    name = "out_of_memory",
    srcs = ["out_of_memory.cc"],
    hdrs = ["out_of_memory.h"],
)

cc_library(
    name = "run",
    srcs = [
        "checkpointer.cc",
        "checkpointer.h",
        "detach.cc",
        "detach.h",
        "feed.cc",
        "feed.h",
        "metrics.cc",
        "metrics.h",
        "own_files.cc",
        "own_files.h",
        "progress.cc",
        "results_folder.cc",
        "results_folder.h",
        "run.cc",
        "runner.cc",
        "runner.h",
        "save_clock.cc",
        "save_clock.h",
        "stop_signals.cc",
        "stop_signals.h",
        "tensorboard.cc",
        "tensorboard.h",
        "weights_file.cc",
        "weights_file.h",
    ],
    hdrs = [
        "progress.h",
        "run.h",
    ],
    deps = [
        ":errors",
        ":launch",
        ":profile_report",
        ":table",
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/checkpoint",
        "//runtime/data:cursor",
        "//runtime/data:dataset",
        "//runtime/data:fingerprint",
        "//runtime/data:output_collector",
        "//runtime/io:files",
        "//runtime/io:tensor",
        "//runtime/io:weight_files",
        "//runtime/job",
        "//runtime/job:mpi",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:plan_file",
        "//runtime/plan:schema",
        "//runtime/plan:version",
        "//runtime/session",
        "//third_party:crc32c",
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
        "inspector.cc",
        "report.h",
        "report_json.cc",
        "report_page.cc",
    ],
    hdrs = [
        "devices.h",
        "explanation.h",
        "forecast.h",
        "inspect.h",
        "inspector.h",
    ],
    textual_hdrs = [name + ".inc" for name in PAGE],
    deps = [
        ":errors",
        ":profile_report",
        ":table",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/cuda:backend",
        "//runtime/executor",
        "//runtime/io:files",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:plan_file",
        "//runtime/plan:schema",
        "//runtime/session:layout",
        "//third_party:json",
    ],
)

cc_library(
    name = "commands",
    srcs = ["commands.cc"],
    hdrs = ["commands.h"],
    deps = [
        ":errors",
        ":inspect",
        ":out_of_memory",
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

cc_library(
    name = "launch",
    srcs = ["launch.cc"],
    hdrs = ["launch.h"],
    deps = [
        ":errors",
        "//runtime/job",
        "//runtime/job:mpi",
    ],
)

cc_library(
    name = "profile_report",
    srcs = ["profile_report.cc"],
    hdrs = ["profile_report.h"],
    deps = [
        ":table",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/io:files",
        "//runtime/session",
        "//third_party:json",
    ],
)
