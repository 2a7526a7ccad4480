channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - hatchling=1.*
  - patchelf=0.19.2
