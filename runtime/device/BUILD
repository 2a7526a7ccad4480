package(default_visibility = ["//runtime:users"])

cc_library(
    name = "device",
    hdrs = [
        "call_cache.h",
        "device.h",
        "library_shapes.h",
    ],
    deps = [
        "//runtime/memory:region_source",
        "//runtime/plan:schema",
        "//third_party:abseil",
    ],
)
