# For the tests alone. It cannot share an environment with Open MPI.
channels: [conda-forge, nodefaults]
dependencies:
  - mpich=5.0.2
