package(default_visibility = ["//runtime:users"])

cc_library(
    name = "files",
    srcs = [
        "files.cc",
        "line_file.cc",
        "mapping_guard.cc",
        "output_path.cc",
    ],
    hdrs = [
        "files.h",
        "line_file.h",
        "mapping_guard.h",
        "output_path.h",
    ],
    deps = [
        "//runtime/base:hash",
        "//runtime/base:status",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "tensor",
    srcs = [
        "convert.cc",
        "tensor.cc",
    ],
    hdrs = [
        "convert.h",
        "tensor.h",
    ],
    deps = [
        "//runtime/base:status",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
        "//third_party:abseil",
    ],
)

cc_library(
    name = "safetensors",
    srcs = [
        "npy.cc",
        "npy.h",
        "npz.cc",
        "npz.h",
        "safetensors.cc",
    ],
    hdrs = ["safetensors.h"],
    deps = [
        ":files",
        ":tensor",
        "//runtime/base:json",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/plan:dtype",
        "//third_party:abseil",
        "//third_party:zip",
    ],
)

cc_library(
    name = "weight_files",
    srcs = ["weight_files.cc"],
    hdrs = ["weight_files.h"],
    deps = [
        ":safetensors",
        "//runtime/base:hash",
        "//runtime/base:json",
        "//runtime/base:status",
        "//runtime/base:text",
        "//third_party:abseil",
    ],
)

cc_test(
    name = "io_test",
    size = "small",
    srcs = ["io_test.cc"],
    deps = [
        ":files",
        ":safetensors",
        ":tensor",
        "//runtime/base:text",
        "//runtime/testing:helpers",
        "//third_party:zip",
    ],
)
