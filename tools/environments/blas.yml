# MKL and libxsmm, which only benchmarks/dense opens, at run time.
channels: [conda-forge, nodefaults]
dependencies:
  - libblas=*=*netlib # libxsmm links to one, which is never called. This one starts no threads.
  - libxsmm=1.17 # The build of 2.0.0 needs glibc 2.38.
  - mkl=2026.1.0
