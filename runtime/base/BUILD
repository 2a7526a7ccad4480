package(default_visibility = ["//runtime:users"])

cc_library(
    name = "status",
    srcs = ["status.cc"],
    hdrs = ["status.h"],
    deps = ["//third_party:abseil"],
)

cc_library(
    name = "text",
    srcs = ["text.cc"],
    hdrs = ["text.h"],
    deps = [
        "//third_party:abseil",
        "//third_party:utf8",
    ],
)

cc_library(
    name = "threads",
    srcs = ["threads.cc"],
    hdrs = ["threads.h"],
    linkopts = ["-pthread"],
)

cc_library(
    name = "hash",
    hdrs = ["hash.h"],
    deps = ["//third_party:xxhash"],
)

cc_library(
    name = "rounding",
    hdrs = ["rounding.h"],
)

cc_library(
    name = "json",
    hdrs = ["json.h"],
    deps = ["//third_party:json"],
)

cc_library(
    name = "messages",
    srcs = ["messages.cc"],
    hdrs = ["messages.h"],
    deps = [
        ":text",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "out_of_memory",
    srcs = ["out_of_memory.cc"],
    hdrs = ["out_of_memory.h"],
)
