channels: [conda-forge, nodefaults]
dependencies:
  - firefox=143.*
  - geckodriver=0.37.1
  # Firefox needs these, and its package does not say so.
  - alsa-lib
  - fonts-conda-forge
  - gtk3=3.24.*
  - nss=3.118
