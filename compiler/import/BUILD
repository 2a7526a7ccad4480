load("//third_party:mlir.bzl", "mlir_library")

mlir_library(
    name = "import",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "import.h",
            "nesting.h",
        ],
    ),
    hdrs = [
        "import.h",
        "nesting.h",
    ],
    visibility = ["//third_party:compiler_side"],
    deps = [
        "//compiler:model",
        "//compiler:modes",
        "//ops",
        "//ops/composites",
        "//third_party:zip",
    ],
)
