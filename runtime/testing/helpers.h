// Matchers, tensors and temporary files for the runtime's tests.

#ifndef RUNTIME_TESTING_HELPERS_H_
#define RUNTIME_TESTING_HELPERS_H_

#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "runtime/io/tensor.h"

namespace lockstep::runtime {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The message of an error, or "no error".
template <typename Result>
std::string ErrorOf(const Result& result) {
  return result.ok() ? "no error" : std::string(StatusOf(result).message());
}

#define ASSERT_OK(result) ASSERT_EQ(::lockstep::runtime::ErrorOf(result), "no error")
#define EXPECT_ERROR(result, text) \
  EXPECT_THAT(::lockstep::runtime::ErrorOf(result), ::testing::HasSubstr(text))

template <typename T>
Tensor MakeTensor(plan::DType dtype, std::vector<int64_t> shape, const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {dtype, std::move(shape), {bytes.begin(), bytes.end()}};
}

inline Tensor Floats(std::vector<int64_t> shape, const std::vector<float>& values) {
  return MakeTensor(plan::DType::F32, std::move(shape), values);
}

inline Tensor Longs(std::vector<int64_t> shape, const std::vector<int64_t>& values) {
  return MakeTensor(plan::DType::I64, std::move(shape), values);
}

template <typename T>
std::vector<T> ValuesOf(std::span<const std::byte> bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

inline std::vector<float> CountingFrom(float first, size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// Such as "cpu:0,cpu:1".
inline std::string CpuList(int devices) {
  std::string list;
  for (int device = 0; device < devices; ++device)
    list += (device > 0 ? ",cpu:" : "cpu:") + std::to_string(device);
  return list;
}

// A path in a folder that belongs to the running test.
inline std::filesystem::path TestPath(const std::string& name) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const auto folder =
      std::filesystem::path(testing::TempDir()) / test.test_suite_name() / test.name();
  std::filesystem::create_directories(folder);
  return folder / name;
}

inline std::string ReadFile(const std::filesystem::path& path) {
  std::stringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

inline std::filesystem::path WriteTestFile(const std::string& name, const std::string& contents) {
  std::ofstream(TestPath(name), std::ios::binary) << contents;
  return TestPath(name);
}

}  // namespace lockstep::runtime

#endif  // RUNTIME_TESTING_HELPERS_H_
