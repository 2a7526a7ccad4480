load("@environments//:paths.bzl", "CPP_ENV")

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
