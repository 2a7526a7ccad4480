load("//third_party:mlir.bzl", "mlir_library")

package(default_visibility = ["//visibility:public"])

mlir_library(
    name = "load_model",
    srcs = ["load_model.cc"],
    hdrs = ["load_model.h"],
    visibility = [
        "//tests/cuda:__subpackages__",
        "//tools/fuzz:__pkg__",
    ],
    deps = [
        "//compiler",
        "//compiler/import",
        "//runtime/io:files",
        "//runtime/io:safetensors",
        "//runtime/plan:access",
        "//runtime/plan:plan_file",
    ],
)

mlir_library(
    name = "compile",
    srcs = [
        "compile.cc",
        "dump_folder.cc",
        "dump_folder.h",
        "explain.cc",
        "fit_memory.cc",
        "fit_memory.h",
        "with_compiler.cc",
        "with_compiler.h",
    ],
    hdrs = [
        "compile.h",
        "explain.h",
    ],
    visibility = ["//visibility:private"],
    deps = [
        ":load_model",
        "//compiler",
        "//compiler/import",
        "//runtime/base:hash",
        "//runtime/base:text",
        "//runtime/io:files",
        "//runtime/io:safetensors",
        "//runtime/plan:access",
        "//runtime/plan:plan_file",
        "//runtime/plan:version",
        "//tools/cli:errors",
        "//tools/cli:inspect",
        "//tools/cli:out_of_memory",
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
        "//tools/cli:out_of_memory",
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
