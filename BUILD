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
