load("@browser//:paths.bzl", "BROWSER_ENV")
load("//tests:pytest.bzl", "pytest")

pytest(
    name = "report",
    srcs = glob(["*.py"]),
    env = {"LOCKSTEP_BROWSER_ENV": BROWSER_ENV},
    # Firefox makes namespaces of its own.
    tags = ["no-sandbox"],
)
