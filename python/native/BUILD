# What the Python package loads. Its interface is internal: the two are always built together.
cc_binary(
    name = "liblockstep.so",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    additional_linker_inputs = ["exports.lds"],
    linkopts = [
        "-Wl,--version-script=$(location exports.lds)",
        "-Wl,--no-undefined",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/checkpoint",
        "//runtime/distributed/job",
        "//runtime/session",
        "//third_party:json",
        "//tools/cli:launch",
        "@environments//:dlpack",
    ],
)
