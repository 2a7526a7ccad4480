load("//tests:pytest.bzl", "pytest")

# One target, so that PyTorch is loaded once.
pytest(
    name = "ops",
    srcs = glob(["*.py"]),
    data = [
        "//:docs/ops.md",
        "//ops:definitions",
        "//ops/core:base.td",
        "//ops/core:interfaces.td",
    ],
)
