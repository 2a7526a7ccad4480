load("//tests:pytest.bzl", "pytest")

pytest(
    name = "mpi",
    srcs = glob(["*.py"]),
    # Network namespaces cannot be made in the sandbox.
    tags = ["no-sandbox"],
)
