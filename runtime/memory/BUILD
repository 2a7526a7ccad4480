package(default_visibility = ["//runtime:users"])

cc_library(
    name = "region_source",
    hdrs = ["region_source.h"],
)

cc_library(
    name = "host_regions",
    srcs = ["host_regions.cc"],
    hdrs = ["host_regions.h"],
    deps = [":region_source"],
)

cc_library(
    name = "bin_allocator",
    srcs = ["bin_allocator.cc"],
    hdrs = ["bin_allocator.h"],
    deps = [
        ":region_source",
        "//runtime/base:rounding",
        "//runtime/base:status",
        "//runtime/base:text",
        "//third_party:abseil",
    ],
)

cc_test(
    name = "bin_allocator_test",
    size = "small",
    srcs = ["bin_allocator_test.cc"],
    deps = [
        ":bin_allocator",
        ":host_regions",
        "//runtime/testing:helpers",
    ],
)
