package(default_testonly = True)

cc_library(
    name = "suite",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = [
        "//runtime/backends/cuda:backend",
        "//runtime/distributed/collectives:host_group",
        "//runtime/io:tensor",
        "//runtime/memory:bin_allocator",
        "//runtime/plan:dtype",
        "//runtime/session:device_assignment",
        "//runtime/testing:communicators",
        "//runtime/testing:helpers",
        "//runtime/testing:jobs",
    ],
    alwayslink = True,
)

cc_binary(
    name = "conformance",
    deps = [":suite"],
)

# Devices share the cores, so these differ in threads too.
[cc_test(
    name = name,
    size = "small",
    env = {"LOCKSTEP_DEVICES": devices},
    deps = [":suite"],
) for name, devices in [
    ("one_cpu_test", "cpu:0"),
    ("three_cpus_test", "cpu:0,cpu:1,cpu:2"),
]]

sh_test(
    name = "doubles_test",
    size = "small",
    srcs = ["on_doubles.sh"],
    args = ["$(rootpath :conformance)"],
    data = [
        ":conformance",
        "//tests/cuda/doubles",
    ],
)
