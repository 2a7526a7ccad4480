load("//tests:pytest.bzl", "pytest")

pytest(
    name = "examples_test",
    srcs = glob(["*.py"]),
)
