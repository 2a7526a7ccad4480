package(default_testonly = True)

[cc_binary(
    name = name,
    srcs = ["bfloat16_emulator.cc"],
    linkshared = True,
    local_defines = defines,
) for name, defines in [
    ("libavx512_bf16.so", []),
    (
        "libamx.so",
        ["WITH_AMX"],
    ),
]]
