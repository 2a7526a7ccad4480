// How a tensor is laid over the ranks of the data-parallel mesh axis, and how ops pass that on.

#ifndef OPS_CORE_PLACEMENT_H_
#define OPS_CORE_PLACEMENT_H_

#include <optional>

#include "ops/size/size.h"

namespace lockstep {

enum class Reduction : uint8_t { Sum, Product, Max, Min };
llvm::StringRef nameOf(Reduction reduction);
std::optional<Reduction> parseReduction(llvm::StringRef name);

// The symbols for how many of `rows` a rank holds, and for the first of them.
Size localRows(const Size& rows);
Size firstRow(const Size& rows);

// The symbols for how many ranks there are, and for which of them runs the program.
inline constexpr llvm::StringLiteral kRanks = "mesh.ranks";
inline constexpr llvm::StringLiteral kRank = "mesh.rank";

struct Placement {
  enum class Kind : uint8_t {
    Replicated,  // Every rank has the whole tensor.
    Split,       // Each has the part that belongs to its rows.
    Partial,     // The tensor is the reduction of what the ranks have.
  };
  Kind kind = Kind::Replicated;

  // Position i on a split axis belongs to row (i // run) % rows. So the split survives a reshape
  // that merges the batch axis with others, on either side.
  int64_t axis = 0;
  Size rows = 0;
  Size run = 0;
  // The rows are not the batch's: they are cut into runs of one length, as a sharded state is.
  bool even = false;

  Reduction reduction = Reduction::Sum;

  static Placement split(int64_t axis, const Size& rows, const Size& run = 1) {
    return {.kind = Kind::Split, .axis = axis, .rows = rows, .run = run};
  }
  static Placement evenly(const Size& elements) {
    return {.kind = Kind::Split, .rows = elements, .run = 1, .even = true};
  }
  static Placement partial(Reduction reduction) {
    return {.kind = Kind::Partial, .reduction = reduction};
  }
  bool isReplicated() const { return kind == Kind::Replicated; }
  bool isSplit() const { return kind == Kind::Split; }
  bool isPartial() const { return kind == Kind::Partial; }

  // The same rows, on another axis.
  Placement along(int64_t newAxis, const Size& newRun) const;
  // How many of the rows one rank holds, and the first of them.
  Size local() const;
  Size first() const;
  // What one rank holds of a tensor of this shape.
  Shape localShape(llvm::ArrayRef<Size> shape) const;
  // The same split on a reshaped tensor, if it still falls on one axis.
  std::optional<Placement> reshaped(llvm::ArrayRef<Size> from, llvm::ArrayRef<Size> to) const;

  bool operator==(const Placement&) const = default;
  friend llvm::hash_code hash_value(const Placement& p) {
    return llvm::hash_combine(p.kind, p.axis, p.rows, p.run, p.even, p.reduction);
  }
};

// An einsum-like description of an op. Axes with the same factor are split together. Splitting a
// factor that a result lacks leaves that result partial.
struct ShardingRule {
  using Factors = llvm::SmallVector<int64_t, 4>;
  // The op must see all of such an axis.
  static constexpr int64_t kWhole = -1;
  // An axis of the elements that a mask picked along factor 0. Each rank keeps what it picked.
  static constexpr int64_t kPicked = -2;

  llvm::SmallVector<Factors, 2> operands;
  llvm::SmallVector<Factors, 1> results;
  // Null if the ranks' results are not combined: each goes on with its own.
  std::optional<Reduction> reduction = Reduction::Sum;
  // The op is a reshape: in place of factors, rows keep their row-major position.
  bool regroups = false;
  // Sets of operands in which, together, the op is linear. If those are partial sums and the others
  // replicated, the results are partial sums.
  llvm::SmallVector<llvm::SmallVector<unsigned, 2>, 2> linearIn;
  // The operand that is such a mask. It alone decides whether the op is split.
  std::optional<unsigned> mask;

  // Factors 0 to rank - 1.
  static Factors sequence(int64_t rank);
  // Every operand and the one result have the same axes, of which `whole` must not be split.
  static ShardingRule alike(size_t operands, int64_t rank, std::optional<int64_t> whole = {});
};

}  // namespace lockstep

#endif  // OPS_CORE_PLACEMENT_H_
