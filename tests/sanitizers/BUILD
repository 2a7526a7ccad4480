# --config=tsan links this into every program.
cc_library(
    name = "tsan",
    srcs = [
        "tsan_openmp.cc",
        "tsan_suppressions.cc",
    ],
    linkopts = ["-ldl"],
    tags = ["manual"],
    visibility = ["//visibility:public"],
    alwayslink = True,
)
