package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

filegroup(
    name = "simulated",
    srcs = [
        "lockstep",
        "//tests/cuda/doubles",
        "//tests/cuda/simulator:simulate-kernels",
        "//tools:lockstep",
    ],
)
