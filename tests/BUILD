package(default_visibility = [
    ":__subpackages__",
    "//examples:__subpackages__",
])

exports_files(["pytest.sh"])

filegroup(
    name = "support",
    srcs = glob(["*.py"]),
)
