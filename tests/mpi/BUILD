load("//tests:pytest.bzl", "pytest")

pytest(
    name = "mpi",
    srcs = glob(["*.py"]),
    # Network namespaces cannot be made in the sandbox.
    tags = ["no-sandbox"],
)

filegroup(
    name = "support",
    srcs = [
        "__init__.py",
        "jobs.py",
    ],
    visibility = ["//tests:__subpackages__"],
)
