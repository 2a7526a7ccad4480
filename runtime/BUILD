# Who may use the runtime's libraries. The compiler is not here: it sees only the plan's schema.
package_group(
    name = "users",
    packages = [
        "//runtime/...",
        "//tests/conformance/...",
        "//tests/cuda/...",
        "//tools/...",
    ],
)
