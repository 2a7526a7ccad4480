// How a tensor is laid over the ranks of one axis of the mesh, and how ops pass that on.
//
// The axes are taken in turn: the program is placed along one, and rewritten as a rank of that axis
// sees it, before it is placed along the next. So a type has one placement, and an op one rule.

#ifndef OPS_CORE_PLACEMENT_H_
#define OPS_CORE_PLACEMENT_H_

#include <optional>

#include "ops/size/size.h"

namespace lockstep {

enum class Reduction : uint8_t { Sum, Product, Max, Min };
llvm::StringRef nameOf(Reduction reduction);
std::optional<Reduction> parseReduction(llvm::StringRef name);

enum class MeshAxis : uint8_t { Data, Tensor, Context };
llvm::StringRef nameOf(MeshAxis axis);
std::optional<MeshAxis> parseMeshAxis(llvm::StringRef name);
// How many ranks lie along it.
Size ranksAlong(MeshAxis axis);

// The symbols for how many of `rows` a rank holds, and for the first of them.
Size localRows(const Size& rows);
Size firstRow(const Size& rows);

// The symbols for how many ranks lie along the data axis, and for which of them runs the program.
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
  // Along the other axes of the mesh, rows are always cut so.
  MeshAxis over = MeshAxis::Data;
  // A rank has half of its share from the front and half from the back, mirrored. That evens out
  // work which grows along the axis, as causal attention's does.
  bool folded = false;

  Reduction reduction = Reduction::Sum;

  static Placement split(int64_t axis, const Size& rows, const Size& run = 1) {
    return {.kind = Kind::Split, .axis = axis, .rows = rows, .run = run};
  }
  static Placement evenly(const Size& elements) {
    return {.kind = Kind::Split, .rows = elements, .run = 1, .even = true};
  }
  static Placement divided(MeshAxis over, int64_t axis, const Size& rows, const Size& run = 1) {
    return {.kind = Kind::Split, .axis = axis, .rows = rows, .run = run, .over = over};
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
  // The most that any rank holds, if the rows are cut into runs of one length.
  Size most() const { return ceilDiv(rows, ranksAlong(over)); }
  // What one rank holds of a tensor of this shape.
  Shape localShape(llvm::ArrayRef<Size> shape) const;
  // The same split on a reshaped tensor, if it still falls on one axis.
  std::optional<Placement> reshaped(llvm::ArrayRef<Size> from, llvm::ArrayRef<Size> to) const;

  bool operator==(const Placement&) const = default;
  friend llvm::hash_code hash_value(const Placement& p) {
    return llvm::hash_combine(p.kind, p.axis, p.rows, p.run, p.even, p.over, p.folded, p.reduction);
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

  // A factor that the data axis never splits, and the others only in some ways. The op is Divisible
  // if a rank must then do something else than the same op on its parts.
  struct Limit {
    enum class Kind : uint8_t {
      Any,
      Periodic,  // The split comes round a whole number of times in `size` elements.
      Grouped,   // Each tensor's axis is `size` groups, and each rank has one run of whole groups.
      Shifted,   // Each tensor's axis is divided by its own extent, and ranks exchange their edges.
    };
    int64_t factor;
    Kind kind = Kind::Any;
    Size size = 0;
  };
  llvm::SmallVector<Limit, 1> limits;
  // Later positions take more work, so a folded split is the better one.
  bool causal = false;

  void keepWhole(int64_t factor);
  // The rule for the batch's rows, in which factors with limits are whole.
  ShardingRule forRows() const;

  // Factors 0 to rank - 1.
  static Factors sequence(int64_t rank);
  // Every operand and the one result have the same axes, of which `whole` must not be split.
  static ShardingRule alike(size_t operands, int64_t rank, std::optional<int64_t> whole = {});
};

}  // namespace lockstep

#endif  // OPS_CORE_PLACEMENT_H_
