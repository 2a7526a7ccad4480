package(default_visibility = ["//visibility:public"])

cc_binary(
    name = "lockstep",
    srcs = ["//tools/cli:lockstep.cc"],
    data = [":lockstep-compiler"],
    deps = [
        "//runtime/base:messages",
        "//tools/cli:commands",
    ],
)

cc_binary(
    name = "lockstep-compiler",
    srcs = ["//tools/cli:lockstep_compiler.cc"],
    copts = ["-O1"],
    deps = [
        "//compiler/driver",
        "//passes",
        "//runtime/base:text",
        "//runtime/io:files",
        "//third_party:cli11",
        "//tools/cli:commands",
    ],
)

cc_binary(
    name = "lockstep-opt",
    deps = ["//tools/dev:opt_main"],
)
