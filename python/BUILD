# The package, and the native files that it needs.
filegroup(
    name = "python",
    srcs = glob(["lockstep/**/*.py"]) + [
        "//python/native:_runtime.abi3.so",
        "//tools:lockstep",
        "//tools:lockstep-compiler",
    ],
    visibility = ["//visibility:public"],
)
