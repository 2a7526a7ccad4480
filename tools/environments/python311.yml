# For its headers; see third_party/python.bzl.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
