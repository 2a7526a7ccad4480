load("//tests:pytest.bzl", "pytest")

SUPPORT = [
    "__init__.py",
    "conftest.py",
    "reports.py",
    "wrappers.py",
]

pytest(
    name = "models_test",
    srcs = ["test_models.py"] + SUPPORT,
)

pytest(
    name = "training_test",
    srcs = [
        "test_collectives.py",
        "test_optimizers.py",
        "test_processors.py",
        "test_repeatability.py",
        "test_shapes.py",
        "test_splits.py",
        "test_state.py",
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
        "test_stored_plan.py",
    ] + SUPPORT,
    data = ["version_1.plan"],
)
