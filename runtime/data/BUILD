package(default_visibility = ["//runtime:users"])

cc_library(
    name = "dataset",
    srcs = [
        "dataset.cc",
        "prefetcher.cc",
        "shuffle.cc",
    ],
    hdrs = [
        "dataset.h",
        "prefetcher.h",
        "shuffle.h",
    ],
    linkopts = ["-pthread"],
    deps = [
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/executor:batch",
        "//runtime/io:safetensors",
        "//runtime/plan:schema",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "fingerprint",
    srcs = ["fingerprint.cc"],
    hdrs = ["fingerprint.h"],
    deps = [
        ":dataset",
        "//runtime/base:hash",
        "//runtime/base:status",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "cursor",
    srcs = ["cursor.cc"],
    hdrs = ["cursor.h"],
    deps = [
        "//runtime/base:status",
        "//runtime/base:text",
    ],
)

cc_library(
    name = "output_collector",
    srcs = ["output_collector.cc"],
    hdrs = ["output_collector.h"],
    deps = [
        "//runtime/base:status",
        "//runtime/io:files",
        "//runtime/io:safetensors",
        "//runtime/io:tensor",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
    ],
)

cc_test(
    name = "data_test",
    size = "small",
    srcs = ["data_test.cc"],
    deps = [
        ":dataset",
        ":output_collector",
        "//runtime/testing:helpers",
        "//runtime/testing:programs",
    ],
)
