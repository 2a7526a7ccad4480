load("@mpich//:paths.bzl", "MPICH_ENV")
load("//tests:pytest.bzl", "pytest")

pytest(
    name = "mpi",
    srcs = glob(["*.py"]),
    data = [":collectives_test"],
    env = {
        "LOCKSTEP_COLLECTIVES_TEST": "$(rootpath :collectives_test)",
        "LOCKSTEP_MPICH_ENV": MPICH_ENV,
    },
    # Network namespaces cannot be made in the sandbox.
    tags = ["no-sandbox"],
)

# The C++ environment's compiler finds Open MPI's header by itself.
cc_test(
    name = "open_mpi_abi_test",
    size = "small",
    srcs = ["abi_test.cc"],
    deps = [
        "//runtime/distributed/job:mpi_abi",
        "//third_party:gtest_main",
    ],
)

cc_test(
    name = "mpich_abi_test",
    size = "small",
    srcs = ["abi_test.cc"],
    local_defines = ["LOCKSTEP_EXPECT_MPICH"],
    deps = [
        "//runtime/distributed/job:mpi_abi",
        "//third_party:gtest_main",
        "@mpich//:headers",
    ],
)

filegroup(
    name = "support",
    srcs = [
        "__init__.py",
        "jobs.py",
    ],
    visibility = ["//tests:__subpackages__"],
)

cc_binary(
    name = "collectives_test",
    testonly = True,
    srcs = ["collectives_test.cc"],
    deps = [
        "//runtime/distributed/collectives:host_group",
        "//runtime/distributed/job:join",
        "//runtime/testing:communicators",
        "//runtime/testing:helpers",
    ],
)
