#include "ops/core/placement.h"

#include <array>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/Twine.h"

namespace lockstep {
namespace {

constexpr std::array<llvm::StringLiteral, 4> kReductions = {"sum", "product", "max", "min"};

constexpr std::array<llvm::StringLiteral, 3> kMeshAxes = {"data", "tensor", "context"};

// A batch whose size was fixed at export has no symbol of its own.
Size rowSymbol(const Size& rows, llvm::StringRef suffix) {
  return Size::symbol(((rows.asSymbol().empty() ? "batch" : rows.asSymbol()) + suffix).str());
}

}  // namespace

llvm::StringRef nameOf(Reduction reduction) { return kReductions[static_cast<int>(reduction)]; }

std::optional<Reduction> parseReduction(llvm::StringRef name) {
  const auto* found = llvm::find(kReductions, name);
  if (found == kReductions.end()) return std::nullopt;
  return static_cast<Reduction>(found - kReductions.begin());
}

llvm::StringRef nameOf(MeshAxis axis) { return kMeshAxes[static_cast<int>(axis)]; }

std::optional<MeshAxis> parseMeshAxis(llvm::StringRef name) {
  const auto* found = llvm::find(kMeshAxes, name);
  if (found == kMeshAxes.end()) return std::nullopt;
  return static_cast<MeshAxis>(found - kMeshAxes.begin());
}

Size ranksAlong(MeshAxis axis) {
  return Size::symbol(std::array{kRanks, kTensorRanks, kContextRanks}[static_cast<int>(axis)]);
}

Size localRows(const Size& rows) { return rowSymbol(rows, ".local"); }
Size firstRow(const Size& rows) { return rowSymbol(rows, ".first"); }

Placement Placement::along(int64_t newAxis, const Size& newRun) const {
  Placement moved = *this;
  moved.axis = newAxis;
  moved.run = newRun;
  return moved;
}

Size Placement::local() const {
  if (over != MeshAxis::Data) return share(rows, ranksAlong(over));
  return even ? max(0, min(most(), rows - first())) : localRows(rows);
}

Size Placement::first() const {
  if (over != MeshAxis::Data) return shareStart(rows, ranksAlong(over));
  return even ? min(rows, Size::symbol(kRank) * most()) : firstRow(rows);
}

Shape Placement::localShape(llvm::ArrayRef<Size> shape) const {
  Shape local(shape);
  if (isSplit()) local[axis] = floorDiv(shape[axis], rows) * this->local();
  return local;
}

std::optional<Placement> Placement::reshaped(llvm::ArrayRef<Size> from,
                                             llvm::ArrayRef<Size> to) const {
  // How often the rows come round, in row-major order.
  const Size rounds = product(from.take_front(axis)) * floorDiv(from[axis], rows * run);
  for (int64_t candidate = 0; candidate < std::ssize(to); ++candidate) {
    const std::optional<Size> own = exactDiv(rounds, product(to.take_front(candidate)));
    if (!own) continue;
    if (std::optional<Size> newRun = exactDiv(to[candidate], *own * rows); newRun && *newRun != 0) {
      return along(candidate, *newRun);
    }
  }
  return std::nullopt;
}

void ShardingRule::keepWhole(int64_t factor) {
  for (Factors& factors : llvm::concat<Factors>(operands, results))
    llvm::replace(factors, factor, kWhole);
}

ShardingRule ShardingRule::forRows() const {
  ShardingRule rule = *this;
  for (const Limit& limit : std::exchange(rule.limits, {})) rule.keepWhole(limit.factor);
  return rule;
}

ShardingRule::Factors ShardingRule::sequence(int64_t rank) {
  return llvm::to_vector_of<int64_t, 4>(llvm::seq(rank));
}

ShardingRule ShardingRule::alike(size_t operands, int64_t rank, std::optional<int64_t> whole) {
  Factors factors = sequence(rank);
  if (whole) factors[*whole] = kWhole;
  ShardingRule rule{.results = {factors}};
  rule.operands.assign(operands, factors);
  return rule;
}

}  // namespace lockstep
