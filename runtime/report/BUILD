package(default_visibility = ["//runtime:users"])

# The parts of the report's page. Each becomes a string literal.
PAGE = {
    "script": [
        "elements.js",
        "graph.js",
        "passes.js",
        "memory.js",
        "mesh.js",
        "main.js",
    ],
    "skeleton": ["skeleton.html"],
    "style": ["style.css"],
}

[genrule(
    name = name + "_literal",
    srcs = ["page/" + file for file in files],
    outs = [name + ".inc"],
    cmd = """{ printf 'R"page('; cat $(SRCS); echo ')page"'; } >$@""",
) for name, files in PAGE.items()]

cc_library(
    name = "report",
    srcs = [
        "forecast.cc",
        "inspect.cc",
        "inspect_commands.cc",
        "inspect_commands.h",
        "placements.cc",
        "placements.h",
        "report_json.cc",
        "report_page.cc",
        "roofline.cc",
        "stage_report.cc",
        "traffic.cc",
    ],
    hdrs = [
        "explanation.h",
        "forecast.h",
        "inspect.h",
        "report.h",
        "roofline.h",
        "stage_report.h",
        "traffic.h",
    ],
    textual_hdrs = [name + ".inc" for name in PAGE],
    deps = [
        ":profile_report",
        ":table",
        "//runtime/base:json",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/executor",
        "//runtime/io:files",
        "//runtime/plan:access",
        "//runtime/plan:dtype",
        "//runtime/plan:effects",
        "//runtime/plan:plan_file",
        "//runtime/plan:schema",
        "//runtime/session:device_assignment",
    ],
)

cc_test(
    name = "mesh_report_test",
    size = "small",
    srcs = ["mesh_report_test.cc"],
    deps = [
        ":report",
        "//runtime/testing:helpers",
        "//runtime/testing:programs",
    ],
)

cc_library(
    name = "table",
    srcs = ["table.cc"],
    hdrs = ["table.h"],
    deps = ["//runtime/base:text"],
)

cc_library(
    name = "profile_report",
    srcs = ["profile_report.cc"],
    hdrs = ["profile_report.h"],
    deps = [
        ":table",
        "//runtime/base:json",
        "//runtime/base:status",
        "//runtime/base:text",
        "//runtime/io:files",
        "//runtime/session",
    ],
)
