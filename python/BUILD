# The package, and the two native files that it needs.
filegroup(
    name = "python",
    srcs = glob(["lockstep/*.py"]) + [
        "//tools:lockstep",
        "//tools/binding:liblockstep.so",
    ],
    visibility = ["//visibility:public"],
)
