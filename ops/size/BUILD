cc_library(
    name = "size",
    srcs = [
        "condition.cc",
        "facts.cc",
        "size.cc",
    ],
    hdrs = [
        "condition.h",
        "facts.h",
        "size.h",
    ],
    visibility = ["//third_party:compiler_side"],
    deps = ["//third_party:mlir"],
)

cc_test(
    name = "size_test",
    size = "small",
    srcs = ["size_test.cc"],
    deps = [
        ":size",
        "//third_party:gtest_main",
    ],
)
