#include "runtime/distributed/collectives/reduce.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <type_traits>

#include "runtime/plan/elements.h"

namespace lockstep::runtime {
namespace {

template <typename T, typename Accumulator, typename Combine>
void Reduce(std::span<std::byte* const> copies, std::span<std::byte* const> results, int64_t begin,
            int64_t end, Combine combine) {
  constexpr int64_t kChunk = 1024;  // stays in the first-level cache
  constexpr int64_t kWidth = sizeof(T);
  if (copies.size() == 2 && results.size() == 1) {
    // One pass, which keeps both copies streaming from memory.
    const T* first = reinterpret_cast<const T*>(copies[0] + begin);
    const T* second = reinterpret_cast<const T*>(copies[1] + begin);
    T* result = reinterpret_cast<T*>(results[0] + begin);
    for (int64_t i = 0; i < (end - begin) / kWidth; ++i) {
      result[i] = static_cast<T>(
          combine(static_cast<Accumulator>(first[i]), static_cast<Accumulator>(second[i])));
    }
    return;
  }
  std::array<Accumulator, kChunk> totals;
  for (int64_t at = begin; at < end; at += kChunk * kWidth) {
    const int64_t count = std::min(kChunk, (end - at) / kWidth);
    const T* first = reinterpret_cast<const T*>(copies[0] + at);
    for (int64_t i = 0; i < count; ++i) totals[i] = static_cast<Accumulator>(first[i]);
    for (const std::byte* copy : copies.subspan(1)) {
      const T* next = reinterpret_cast<const T*>(copy + at);
      for (int64_t i = 0; i < count; ++i) {
        totals[i] = combine(totals[i], static_cast<Accumulator>(next[i]));
      }
    }
    for (std::byte* copy : results) {
      T* result = reinterpret_cast<T*>(copy + at);
      for (int64_t i = 0; i < count; ++i) result[i] = static_cast<T>(totals[i]);
    }
  }
}

template <typename T>
void ReduceAs(std::span<std::byte* const> copies, std::span<std::byte* const> results,
              int64_t begin, int64_t end, plan::Reduction reduction) {
  constexpr bool kInteger = std::is_integral_v<T>;
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
  using Arithmetic = std::conditional_t<kInteger, uint64_t, Real>;
  using Ordered = std::conditional_t<kInteger, int64_t, Real>;
  switch (reduction) {
    case plan::Reduction::Sum:
      return Reduce<T, Arithmetic>(copies, results, begin, end, std::plus<>());
    case plan::Reduction::Product:
      return Reduce<T, Arithmetic>(copies, results, begin, end, std::multiplies<>());
    case plan::Reduction::Max:
      return Reduce<T, Ordered>(copies, results, begin, end, [](Ordered a, Ordered b) {
        return b > a || std::isnan(b) ? b : a;
      });
    case plan::Reduction::Min:
      return Reduce<T, Ordered>(copies, results, begin, end, [](Ordered a, Ordered b) {
        return b < a || std::isnan(b) ? b : a;
      });
  }
}

}  // namespace

void ReduceCopies(std::span<std::byte* const> copies, std::span<std::byte* const> results,
                  int64_t begin, int64_t end, plan::DType dtype, plan::Reduction reduction) {
  WithElementType(dtype,
                  [&]<typename T>(T) { ReduceAs<T>(copies, results, begin, end, reduction); });
}

void ReducePiece(std::vector<std::byte*> copies, int64_t row_bytes, int64_t offset,
                 const ScatteredBuffer& buffer) {
  if (buffer.piece == row_bytes) {
    return ReduceCopies(copies, std::span(&buffer.to, 1), 0, buffer.outer * row_bytes,
                        buffer.from.dtype, buffer.from.reduction);
  }
  for (int64_t row = 0; row < buffer.outer && buffer.piece > 0; ++row) {
    for (std::byte*& copy : copies) copy += row == 0 ? offset : row_bytes;
    std::byte* const result = buffer.to + row * buffer.piece;
    ReduceCopies(copies, std::span(&result, 1), 0, buffer.piece, buffer.from.dtype,
                 buffer.from.reduction);
  }
}

}  // namespace lockstep::runtime
