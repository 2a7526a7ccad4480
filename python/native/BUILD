load("//third_party:python.bzl", "PYTHONS")

cc_library(
    name = "client",
    srcs = [
        "client.cc",
        "interrupt.cc",
    ],
    hdrs = [
        "client.h",
        "interrupt.h",
    ],
    deps = [
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/checkpoint",
        "//runtime/distributed/job",
        "//runtime/session",
        "//runtime/train:checkpointer",
        "//runtime/train:step_driver",
        "//third_party:toml",
    ],
)

# The extension module, for each Python. Only a wheel needs those for the older ones.
[cc_binary(
    name = "_runtime.%s.so" % abi,
    srcs = [
        "errors.cc",
        "errors.h",
        "job.cc",
        "job.h",
        "module.cc",
        "queued_transport.cc",
        "queued_transport.h",
        "tensors.cc",
        "tensors.h",
    ],
    additional_linker_inputs = ["exports.lds"],
    copts = ["-Os"],
    linkopts = ["-Wl,--version-script=$(location exports.lds)"],
    linkshared = True,
    tags = [] if abi == "abi3" else ["manual"],
    visibility = ["//visibility:public"],
    deps = [
        ":client",
        "//runtime/distributed/job:join",
        "//runtime/distributed/job:launcher",
        "//runtime/distributed/job:queued_transport",
        "@%s//:nanobind" % environment,
    ],
) for abi, environment in PYTHONS.items()]
