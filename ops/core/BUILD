load("//third_party:mlir.bzl", "mlir_library", "tablegen")

package(default_visibility = ["//third_party:compiler_side"])

exports_files([
    "base.td",
    "interfaces.td",
])

GENERATED = {
    "attributes.cc.inc": "-gen-attrdef-defs",
    "attributes.h.inc": "-gen-attrdef-decls",
    "dialect.cc.inc": "-gen-dialect-defs",
    "dialect.h.inc": "-gen-dialect-decls",
    "interfaces.cc.inc": "-gen-op-interface-defs",
    "interfaces.h.inc": "-gen-op-interface-decls",
    "types.cc.inc": "-gen-typedef-defs",
    "types.h.inc": "-gen-typedef-decls",
}

tablegen(
    name = "generated",
    src = "interfaces.td",
    outs = GENERATED,
    includes = ["base.td"],
)

mlir_library(
    name = "core",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    textual_hdrs = GENERATED.keys(),
    deps = ["//ops/size"],
)
