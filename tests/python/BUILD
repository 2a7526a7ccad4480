load("@mpich//:paths.bzl", "MPICH_ENV")
load("//tests:pytest.bzl", "pytest")

SUPPORT = [
    "__init__.py",
    "conftest.py",
    "models.py",
]

pytest(
    name = "package_test",
    srcs = [
        "test_export.py",
        "test_meta.py",
        "test_restoring.py",
        "test_sharing.py",
        "test_trainer.py",
        "test_verify.py",
    ] + SUPPORT,
)

pytest(
    name = "capture_test",
    srcs = [
        "test_capture.py",
        "test_changes.py",
        "test_modes.py",
        "test_self_check.py",
    ] + SUPPORT,
)

[pytest(
    name = name + "_test",
    srcs = ["test_%s.py" % name] + SUPPORT,
) for name in [
    "control",
    "guards",
    "half",
    "inner_gradients",
    "live",
    "loops",
    "mesh",
    "optimizers",
    "sequences",
    "unused_rows",
]]

pytest(
    name = "processes_test",
    size = "large",
    srcs = [
        "job.py",
        "test_gloo.py",
        "test_processes.py",
    ] + SUPPORT,
    data = ["//tests/mpi:support"],
    env = {"LOCKSTEP_MPICH_ENV": MPICH_ENV},
    # Open MPI needs more of the machine than the sandbox shows.
    tags = ["no-sandbox"],
)

pytest(
    name = "gpu_processes_test",
    srcs = ["test_processes_on_gpus.py"] + SUPPORT,
    data = ["//tests/mpi:support"],
    on_doubles = True,
)

pytest(
    name = "gpu_package_test",
    srcs = ["test_gpu.py"] + SUPPORT,
    on_doubles = True,
)
