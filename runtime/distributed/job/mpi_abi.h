// The two binary interfaces of MPI libraries, as far as the transport uses them. Their functions
// have the same names and arguments, but handles, constants and the layout of a status differ.
// tests/mpi/abi_test.cc compares all this with each library's own mpi.h.

#ifndef RUNTIME_DISTRIBUTED_JOB_MPI_ABI_H_
#define RUNTIME_DISTRIBUTED_JOB_MPI_ABI_H_

#include <cstddef>

namespace lockstep::runtime {

inline constexpr int kMpiSuccess = 0;
inline constexpr int kMpiThreadSerialized = 2;

// libmpi.so.40. Its predefined handles are the addresses of its globals.
struct OpenMpiAbi {
  using Handle = void*;
  struct Status {
    int source;
    int tag;
    int error;
    int cancelled;
    size_t count;
  };
  static constexpr int kAnySource = -1;
  static constexpr int kErrorTruncate = 15;
  static constexpr int kMaxErrorString = 256;
  static constexpr const char* kWorld = "ompi_mpi_comm_world";
  static constexpr const char* kByte = "ompi_mpi_byte";
  static constexpr const char* kErrorsReturn = "ompi_mpi_errors_return";
  static constexpr const char* kMark = kWorld;  // a symbol that only such a library has
};

// libmpi.so.12, of MPICH and the libraries that derive from it, such as Intel's and Cray's.
struct MpichAbi {
  using Handle = int;
  struct Status {
    int count_low;
    int count_high_and_cancelled;
    int source;
    int tag;
    int error;
  };
  static constexpr int kAnySource = -2;
  static constexpr int kErrorTruncate = 14;
  static constexpr int kMaxErrorString = 512;
  static constexpr Handle kWorld = 0x44000000;
  static constexpr Handle kByte = 0x4c00010d;
  static constexpr Handle kErrorsReturn = 0x54000001;
  static constexpr const char* kMark = "MPIR_Dup_fn";  // what its mpi.h makes of MPI_DUP_FN
};

// Each function's name without "MPI_", and its parameters. All return an error code.
// clang-format off
#define LOCKSTEP_MPI_FUNCTIONS(X)                                                                \
  X(Init_thread, int*, char***, int, int*)                                                       \
  X(Finalize, void)                                                                              \
  X(Comm_rank, Handle, int*)                                                                     \
  X(Comm_size, Handle, int*)                                                                     \
  X(Comm_set_errhandler, Handle, Handle)                                                         \
  X(Comm_group, Handle, Handle*)                                                                 \
  X(Comm_create_group, Handle, Handle, int, Handle*)                                             \
  X(Group_incl, Handle, int, const int*, Handle*)                                                \
  X(Group_free, Handle*)                                                                         \
  X(Error_class, int, int*)                                                                      \
  X(Error_string, int, char*, int*)                                                              \
  X(Isend, const void*, int, Handle, int, int, Handle, Handle*)                                  \
  X(Irecv, void*, int, Handle, int, int, Handle, Handle*)                                        \
  X(Ibarrier, Handle, Handle*)                                                                   \
  X(Iallgatherv, const void*, int, Handle, void*, const int*, const int*, Handle, Handle,        \
    Handle*)                                                                                     \
  X(Ialltoallv, const void*, const int*, const int*, Handle, void*, const int*, const int*,      \
    Handle, Handle, Handle*)                                                                     \
  X(Test, Handle*, int*, Status*)                                                                \
  X(Get_count, const Status*, Handle, int*)                                                      \
  X(Iprobe, int, int, Handle, int*, Status*)                                                     \
  X(Recv, void*, int, Handle, int, int, Handle, Status*)
// clang-format on

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_MPI_ABI_H_
