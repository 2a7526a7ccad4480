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
    deps = ["//third_party:abseil"],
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
