load("//tests:pytest.bzl", "pytest")

pytest(
    name = "summary_test",
    size = "small",
    srcs = glob(["*.py"]),
)
