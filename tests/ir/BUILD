load("@environments//:paths.bzl", "CPP_ENV")
load("//tests:pytest.bzl", "pytest")

[
    sh_test(
        name = file.removesuffix(".mlir"),
        size = "small",
        srcs = ["run.sh"],
        args = ["$(location %s)" % file],
        data = [
            file,
            "//tools:lockstep-opt",
        ],
        env = {
            "LOCKSTEP_CPP_ENV": CPP_ENV,
            "LOCKSTEP_OPT": "$(rootpath //tools:lockstep-opt)",
        },
    )
    for file in glob(["**/*.mlir"])
]

pytest(
    name = "layering_test",
    size = "small",
    srcs = ["test_layering.py"],
    data = glob(["**/*.mlir"]) + [
        "//ops:definitions",
        "//passes:sources",
    ],
)
