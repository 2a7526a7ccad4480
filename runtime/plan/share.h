// Which bytes of a tensor a rank holds; see State in plan.fbs.
//
// A share keeps the order of the whole. So what it has of any range of the whole is consecutive in
// its holder's memory, and a device needs one copy for it, however finely the share is strided.

#ifndef RUNTIME_PLAN_SHARE_H_
#define RUNTIME_PLAN_SHARE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {

class Share {
 public:
  Share() = default;

  // Consecutive bytes of the whole.
  explicit Share(Shard range) : run_(range) {}

  // Takes the `window` out of each `period` bytes of the whole, and the `run` out of what is left.
  Share(int64_t period, Shard window, Shard run);

  [[nodiscard]] int64_t bytes() const { return run_.bytes; }
  [[nodiscard]] bool empty() const { return run_.bytes == 0; }

  // How many of its bytes come before that offset in the whole.
  [[nodiscard]] int64_t Before(int64_t offset) const;

  // The range of the whole from its first byte to its last.
  [[nodiscard]] Shard Extent() const;

  // What it has of a range of the whole.
  [[nodiscard]] Share Within(Shard range) const;

  // Whether `part` is some consecutive bytes of this share. If so, they begin at OffsetOf.
  [[nodiscard]] bool Contains(const Share& part) const;
  [[nodiscard]] int64_t OffsetOf(const Share& part) const { return Before(part.Extent().offset); }

  // In order, and of a few megabytes each. No element is cut.
  [[nodiscard]] std::vector<Share> Chunks() const;

  // The same elements, in a tensor whose elements are `to` bytes wide and not `from`.
  [[nodiscard]] Share WithWidth(int64_t from, int64_t to) const;

  // Visits in order the ranges of the whole that it consists of.
  void ForEachRange(absl::FunctionRef<void(Shard)> visit) const;

  bool operator==(const Share&) const = default;

 private:
  [[nodiscard]] bool strided() const { return period_ != window_.bytes; }
  [[nodiscard]] int64_t OffsetInWhole(int64_t byte) const;
  [[nodiscard]] Share Part(int64_t offset, int64_t bytes) const;

  int64_t period_ = 1;
  Shard window_{0, 1};
  Shard run_;
};

// Copies the bytes that both shares have, from the memory of one to that of the other. Returns how
// many there were.
int64_t CopyCommon(const Share& from, std::span<const std::byte> source, const Share& to,
                   std::span<std::byte> target);

// How a tensor is divided among the ranks. The fields are those of a State.
struct Division {
  int stage = -1;
  int64_t rows = 0;
  int64_t inner = 0;
  bool sharded = false;

  // Whether it can be that of a tensor with this many elements.
  [[nodiscard]] bool Suits(int64_t elements) const;
};

inline Division DivisionOf(const plan::State& state) {
  return {state.stage(), state.rows(), state.inner(), state.sharded()};
}

// Whether a rank may hold less than all of it.
inline bool IsDivided(const plan::State& state) {
  return state.stage() >= 0 || state.rows() > 0 || state.sharded();
}

// Whether the rank belongs to a stage that has the state. Its share may still be empty.
inline bool IsInStage(const plan::State& state, const MeshPlace& place) {
  return state.stage() < 0 || state.stage() == place.Along(plan::MeshAxis::Pipeline).rank;
}

// For a tensor of that many `bytes`, whose elements are `width` wide.
Share ShareOf(int64_t bytes, int64_t width, const Division& division, const MeshPlace& place);
Share ShareOf(const plan::State& state, const MeshPlace& place);

// Whether no rank before it holds a copy of its share. Between them, the ranks for which this is
// true hold each byte once.
bool HoldsFirstCopy(const Division& division, const MeshPlace& place);

}  // namespace lockstep::runtime

#endif  // RUNTIME_PLAN_SHARE_H_
