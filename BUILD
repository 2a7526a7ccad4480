exports_files([
    "docs/ops.md",
    "pyproject.toml",
])
