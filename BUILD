exports_files([
    "docs/ops.md",
    "pyproject.toml",
])

filegroup(
    name = "manual",
    srcs = glob([
        "*.md",
        "docs/**",
    ]),
    visibility = ["//tests/docs:__pkg__"],
)

filegroup(
    name = "benchmarks",
    srcs = glob(["benchmarks/*.py"]),
    visibility = ["//tests:__subpackages__"],
)

cc_binary(
    name = "simulated_cores.so",
    srcs = ["benchmarks/simulated_cores.cc"],
    linkshared = True,
)
