load("@environments//:paths.bzl", "CPP_ENV")

package(default_visibility = ["//runtime:users"])

genrule(
    name = "schema_header",
    srcs = ["plan.fbs"],
    outs = ["plan_generated.h"],
    cmd = CPP_ENV + "/bin/flatc --cpp --cpp-std c++17 --scoped-enums --gen-object-api -o $(RULEDIR) $<",
)

cc_library(
    name = "schema",
    hdrs = ["plan_generated.h"],
    visibility = ["//visibility:public"],
    deps = ["//third_party:flatbuffers"],
)

cc_library(
    name = "version",
    hdrs = ["version.h"],
)

cc_library(
    name = "dtype",
    srcs = ["dtype.cc"],
    hdrs = [
        "dtype.h",
        "elements.h",
    ],
    deps = [":schema"],
)

cc_library(
    name = "access",
    srcs = [
        "access.cc",
        "share.cc",
        "stages.cc",
    ],
    hdrs = [
        "access.h",
        "mesh.h",
        "share.h",
        "stages.h",
    ],
    deps = [
        ":dtype",
        ":schema",
        "//runtime/base:text",
        "//third_party:abseil",
    ],
)

cc_test(
    name = "share_test",
    size = "small",
    srcs = ["share_test.cc"],
    deps = [
        ":access",
        "//runtime/testing:helpers",
    ],
)

cc_library(
    name = "effects",
    srcs = ["effects.cc"],
    hdrs = ["effects.h"],
    deps = [
        ":access",
        ":schema",
    ],
)

cc_library(
    name = "plan_file",
    srcs = [
        "plan_file.cc",
        "verify.cc",
        "verify.h",
        "verify_mesh.cc",
        "verify_mesh.h",
    ],
    hdrs = ["plan_file.h"],
    deps = [
        ":access",
        ":dtype",
        ":schema",
        ":version",
        "//runtime/base:hash",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/io:files",
        "//third_party:abseil",
        "//third_party:xxhash",
    ],
)

cc_test(
    name = "plan_file_test",
    size = "small",
    srcs = ["plan_file_test.cc"],
    deps = [
        ":plan_file",
        "//runtime/testing:helpers",
        "//runtime/testing:programs",
        "//third_party:xxhash",
    ],
)
