cc_library(
    name = "checkpoint",
    srcs = [
        "format.cc",
        "manifest_json.cc",
        "manifest_json.h",
        "states.cc",
        "store.cc",
    ],
    hdrs = [
        "format.h",
        "states.h",
        "store.h",
    ],
    visibility = ["//runtime:users"],
    deps = [
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/data:cursor",
        "//runtime/io:files",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
        "//runtime/plan:version",
        "//runtime/session",
        "//third_party:json",
    ],
)
