load("//tests:pytest.bzl", "pytest")

pytest(
    name = "docs",
    srcs = glob(["*.py"]),
    data = [
        "//:manual",
        "//tests/mpi:support",
    ],
    # Open MPI needs more of the machine than the sandbox shows.
    tags = ["no-sandbox"],
)
