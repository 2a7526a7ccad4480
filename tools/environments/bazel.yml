# Bazel lives alone: its abseil and protobuf clash with current ones.
channels: [conda-forge, nodefaults]
dependencies:
  - bazel=7.7.1
