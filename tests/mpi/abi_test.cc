// Compares mpi_abi.h with a library's own header. It is compiled once with each library's.

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <cstddef>
#include <type_traits>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "runtime/distributed/job/mpi_abi.h"

#define LOCKSTEP_TEXT(...) #__VA_ARGS__
#define LOCKSTEP_EXPANSION(macro) LOCKSTEP_TEXT(macro)

namespace lockstep::runtime {
namespace {

#ifdef LOCKSTEP_EXPECT_MPICH
using Abi = MpichAbi;

TEST(MpiAbi, HasTheHandles) {
  EXPECT_EQ(Abi::kWorld, MPI_COMM_WORLD);
  EXPECT_EQ(Abi::kByte, MPI_BYTE);
  EXPECT_EQ(Abi::kErrorsReturn, MPI_ERRORS_RETURN);
  EXPECT_STREQ(Abi::kMark, LOCKSTEP_EXPANSION(MPI_DUP_FN));
}
#else
using Abi = OpenMpiAbi;

TEST(MpiAbi, HasTheHandles) {
  EXPECT_THAT(LOCKSTEP_EXPANSION(MPI_COMM_WORLD), testing::HasSubstr(Abi::kWorld));
  EXPECT_THAT(LOCKSTEP_EXPANSION(MPI_BYTE), testing::HasSubstr(Abi::kByte));
  EXPECT_THAT(LOCKSTEP_EXPANSION(MPI_ERRORS_RETURN), testing::HasSubstr(Abi::kErrorsReturn));
}
#endif

using Handle = Abi::Handle;
using Status = Abi::Status;

// A type of mpi.h, in the terms of mpi_abi.h.
template <typename T>
struct Ours {
  using Type = std::conditional_t<std::is_same_v<T, MPI_Status>, Status, T>;
};
template <typename T>
struct Ours<const T> {
  using Type = const Ours<T>::Type;
};
template <typename T>
struct Ours<T*> {
  static constexpr bool kHandle = std::is_same_v<T*, MPI_Comm> ||
                                  std::is_same_v<T*, MPI_Datatype> ||
                                  std::is_same_v<T*, MPI_Errhandler> ||
                                  std::is_same_v<T*, MPI_Request> || std::is_same_v<T*, MPI_Group>;
  using Type = std::conditional_t<kHandle, void*, typename Ours<T>::Type*>;
};
template <typename... Parameters>
struct Ours<int(Parameters...)> {
  using Type = int(typename Ours<Parameters>::Type...);
};

TEST(MpiAbi, HasTheFunctions) {
#define LOCKSTEP_COMPARE(name, ...) \
  EXPECT_TRUE((std::is_same_v<Ours<decltype(MPI_##name)>::Type, int(__VA_ARGS__)>)) << #name;
  LOCKSTEP_MPI_FUNCTIONS(LOCKSTEP_COMPARE)
#undef LOCKSTEP_COMPARE
}

TEST(MpiAbi, HasTheConstants) {
  EXPECT_EQ(kMpiSuccess, MPI_SUCCESS);
  EXPECT_EQ(kMpiThreadSerialized, MPI_THREAD_SERIALIZED);
  EXPECT_EQ(Abi::kAnySource, MPI_ANY_SOURCE);
  EXPECT_EQ(Abi::kErrorTruncate, MPI_ERR_TRUNCATE);
  EXPECT_EQ(Abi::kMaxErrorString, MPI_MAX_ERROR_STRING);
}

TEST(MpiAbi, HasTheLayoutOfAStatus) {
  EXPECT_EQ(sizeof(Status), sizeof(MPI_Status));
  EXPECT_EQ(alignof(Status), alignof(MPI_Status));
  EXPECT_EQ(offsetof(Status, source), offsetof(MPI_Status, MPI_SOURCE));
  EXPECT_EQ(offsetof(Status, tag), offsetof(MPI_Status, MPI_TAG));
  EXPECT_EQ(offsetof(Status, error), offsetof(MPI_Status, MPI_ERROR));
}

}  // namespace
}  // namespace lockstep::runtime
