load("//tests:pytest.bzl", "pytest")

pytest(
    name = "fuzz",
    srcs = glob(["*.py"]),
)
