load("@cuda//:config.bzl", "NEEDS_CUDA")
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

cc_test(
    name = "foreign_memory_test",
    size = "small",
    srcs = [
        "foreign_memory_test.cc",
        "//tests/cuda/doubles:libcuda.so.1",
    ],
    data = ["//tests/cuda/doubles"],
    env = {
        "LD_LIBRARY_PATH": "tests/cuda/doubles",
        "TMPDIR": "/tmp",
    },
    target_compatible_with = NEEDS_CUDA,
    deps = [
        "//runtime/backends/cuda:backend",
        "//runtime/executor:batch",
        "//runtime/session",
        "//runtime/session:device_assignment",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
        "//runtime/testing:programs",
        "@cuda//:headers",
    ],
)

BATCHES = [
    "gpu_arrays.py",
    "test_batches.py",
    "test_capsules.py",
]

pytest(
    name = "batches_test",
    srcs = BATCHES + ["__init__.py"],
    on_doubles = True,
)

pytest(
    name = "runtime_test",
    srcs = glob(
        ["*.py"],
        exclude = BATCHES,
    ),
    assemble = True,
    data = [
        "//tests/end_to_end:support",
        "//tests/mpi:support",
    ],
    on_doubles = True,
)
