cc_library(
    name = "checkpoint",
    srcs = [
        "format.cc",
        "manifest_json.cc",
        "manifest_json.h",
        "rescue.cc",
        "states.cc",
        "store.cc",
        "weight_shards.cc",
    ],
    hdrs = [
        "format.h",
        "rescue.h",
        "states.h",
        "store.h",
        "weight_shards.h",
    ],
    visibility = ["//runtime:users"],
    deps = [
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/data:cursor",
        "//runtime/distributed/job",
        "//runtime/io:files",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:effects",
        "//runtime/plan:schema",
        "//runtime/plan:version",
        "//runtime/session",
        "//third_party:json",
    ],
)

cc_test(
    name = "mesh_checkpoint_test",
    size = "small",
    srcs = ["mesh_checkpoint_test.cc"],
    deps = [
        ":checkpoint",
        "//runtime/io:weight_files",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
        "//runtime/testing:programs",
    ],
)
