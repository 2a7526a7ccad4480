load("//tests:pytest.bzl", "pytest")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

filegroup(
    name = "simulated",
    srcs = [
        "//tests/cuda/doubles",
        "//tests/cuda/simulator:simulate-kernels",
        "//tools:lockstep",
    ],
)

exports_files(["lockstep"])

pytest(
    name = "runtime_test",
    srcs = glob(["*.py"]),
    assemble = True,
    data = [
        "//tests/end_to_end:support",
        "//tests/mpi:support",
    ],
    on_doubles = True,
)
