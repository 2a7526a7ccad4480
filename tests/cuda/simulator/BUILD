package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "entry",
    hdrs = ["entry.h"],
)

cc_library(
    name = "simulated_module",
    srcs = [
        "block.cc",
        "block.h",
        "simulated_module.cc",
    ],
    hdrs = ["simulated_module.h"],
    linkopts = ["-ldl"],
    deps = [
        ":entry",
        "//third_party:abseil",
        "//third_party:xxhash",
    ],
)
