load("//tests:pytest.bzl", "pytest")

exports_files(["test_models.py"])

SUPPORT = [
    "__init__.py",
    "conftest.py",
    "reports.py",
    "stack.py",
    "wrappers.py",
]

pytest(
    name = "models_test",
    srcs = ["test_models.py"] + SUPPORT,
)

pytest(
    name = "training_test",
    srcs = [
        "test_attention.py",
        "test_collectives.py",
        "test_layouts.py",
        "test_logits.py",
        "test_long_sums.py",
        "test_optimizers.py",
        "test_processors.py",
        "test_repeatability.py",
        "test_shapes.py",
        "test_splits.py",
        "test_state.py",
        "test_written_attention.py",
    ] + SUPPORT,
)

pytest(
    name = "command_test",
    srcs = [
        "test_bad_input.py",
        "test_command_line.py",
        "test_data.py",
        "test_evaluation.py",
        "test_memory.py",
        "test_saved_files.py",
        "test_stored_plan.py",
        "test_tensorboard.py",
        "test_weight_files.py",
    ] + SUPPORT,
    data = glob([
        "version_*",
        "version_*/*",
    ]),
)

SAVING = [
    "test_combinations.py",
    "test_loops.py",
    "test_non_finite.py",
    "test_precision.py",
    "test_recipes.py",
    "test_saving.py",
]

pytest(
    name = "saving_test",
    srcs = SAVING + SUPPORT,
)

[pytest(
    name = name,
    srcs = ["test_control.py"] + SUPPORT,
    on_doubles = name.startswith("gpu"),
) for name in [
    "control_test",
    "gpu_control_test",
]]

pytest(
    name = "mesh_test",
    srcs = ["test_mesh.py"] + SUPPORT,
)

pytest(
    name = "gpu_mesh_test",
    srcs = ["test_mesh.py"] + SUPPORT,
    assemble = True,
    env = {"PYTEST_ADDOPTS": "-k 'all_axes or mixed_precision or bad_label'"},
    on_doubles = True,
)

pytest(
    name = "checkpoints_test",
    srcs = [
        "kills.py",
        "test_accidents.py",
        "test_checkpoints.py",
        "test_users_files.py",
    ] + SUPPORT,
)

filegroup(
    name = "support",
    srcs = SUPPORT,
    visibility = ["//tests:__subpackages__"],
)

pytest(
    name = "gpu_models_test",
    srcs = [
        "test_attention.py",
        "test_models.py",
    ] + SUPPORT,
    assemble = True,
    on_doubles = True,
)

pytest(
    name = "gpu_training_test",
    size = "large",
    srcs = SAVING + [
        "test_logits.py",
        "test_shapes.py",
        "test_splits.py",
        "test_state.py",
    ] + SUPPORT,
    on_doubles = True,
)
