cc_library(
    name = "cpu_device",
    srcs = [
        "convolution.cc",
        "convolution.h",
        "cpu_device.cc",
        "kernel_library.cc",
        "kernel_library.h",
        "matmul.cc",
        "matmul.h",
        "onednn.cc",
        "onednn.h",
        "parallel.cc",
        "parallel.h",
    ],
    hdrs = ["cpu_device.h"],
    linkopts = ["-ldl"],
    visibility = ["//runtime:__subpackages__"],
    deps = [
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/device",
        "//runtime/io:files",
        "//runtime/memory:host_regions",
        "//runtime/memory:region_source",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:schema",
        "//third_party:abseil",
        "//third_party:onednn",
    ],
)

cc_test(
    name = "cpu_device_test",
    size = "small",
    srcs = ["cpu_device_test.cc"],
    deps = [
        ":cpu_device",
        "//runtime/device",
        "//runtime/memory:bin_allocator",
        "//runtime/testing:helpers",
    ],
)
