"""Tests in Python, which drive the built commands."""

load("@environments//:paths.bzl", "CPP_ENV", "PYTHON_ENV")

def pytest(name, srcs, data = [], size = "medium", **kwargs):
    """Runs pytest on the `srcs` whose names begin with test_. They can import tests.harness."""
    native.sh_test(
        name = name,
        size = size,
        srcs = ["//tests:pytest.sh"],
        args = ["$(location %s)" % src for src in srcs if src.startswith("test_")],
        data = srcs + data + [
            "//:pyproject.toml",
            "//tests:support",
            "//tools:lockstep",
            "//tools:lockstep-opt",
        ],
        env = {
            "LOCKSTEP": "$(rootpath //tools:lockstep)",
            "LOCKSTEP_CPP_ENV": CPP_ENV,
            "LOCKSTEP_OPT": "$(rootpath //tools:lockstep-opt)",
            "LOCKSTEP_PYTHON_ENV": PYTHON_ENV,
        },
        **kwargs
    )
