load("//third_party:mlir.bzl", "mlir_library")

package(default_visibility = ["//visibility:public"])

mlir_library(
    name = "compile",
    srcs = ["compile.cc"],
    hdrs = ["compile.h"],
    visibility = ["//visibility:private"],
    deps = [
        "//compiler",
        "//compiler/import",
        "//runtime/io:files",
        "//runtime/io:safetensors",
        "//runtime/plan:plan_file",
        "//runtime/plan:version",
    ],
)

cc_binary(
    name = "lockstep",
    srcs = ["lockstep.cc"],
    copts = ["-O1"],
    deps = [
        ":compile",
        "//passes",
        "//runtime/io:files",
        "//third_party:cli11",
        "//tools/cli:commands",
    ],
)

mlir_library(
    name = "opt_main",
    srcs = ["lockstep_opt.cc"],
    visibility = ["//visibility:private"],
    deps = [
        "//compiler",
        "//compiler/import",
    ],
    alwayslink = True,
)

cc_binary(
    name = "lockstep-opt",
    deps = [":opt_main"],
)
