# Who may use the runtime's libraries. Of the compiler, only its driver is here: the rest
# sees only the plan's schema.
package_group(
    name = "users",
    packages = [
        "//benchmarks/dense",
        "//compiler/driver",
        "//python/...",
        "//runtime/...",
        "//tests/conformance/...",
        "//tests/cuda/...",
        "//tests/mpi",
        "//tools/...",
    ],
)
