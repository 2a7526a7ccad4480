# A release ahead of the compiler, because this one skips system headers and is several times faster.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-tools=22.1.0
  - clang=22.1.0
