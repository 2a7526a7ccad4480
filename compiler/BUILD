load("//third_party:mlir.bzl", "mlir_library")

package(default_visibility = [
    "//compiler:__subpackages__",
    "//tools:__pkg__",
])

mlir_library(
    name = "model",
    hdrs = ["model.h"],
)
