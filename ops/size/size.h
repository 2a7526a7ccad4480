// Symbolic integers: the extents of tensors, and the index arithmetic of kernels.
//
// A Size is a polynomial with integer coefficients over atoms. An atom is a symbol, or the floor
// quotient, minimum or maximum of two Sizes, or one rank's share of a Size. Sizes are immutable and
// canonical, so `==` compares spelling: equal Sizes always have equal values, and unequal ones may
// have. To ask about values, use Facts.
//
// There is no remainder atom: a % b is a - b*(a // b), so splitting an index and joining it again
// cancels by itself. Anything divided by 0 is 0.

#ifndef OPS_SIZE_SIZE_H_
#define OPS_SIZE_SIZE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"

namespace lockstep {

struct Atom;
using AtomRef = std::shared_ptr<const Atom>;

// A coefficient times a sorted product of atoms.
struct Term {
  int64_t coefficient;
  llvm::SmallVector<AtomRef, 2> atoms;
};

// The symbols for how many ranks lie along the axes of the mesh that divide the model. With the
// suffix, each says which of those ranks runs the program.
inline constexpr llvm::StringLiteral kTensorRanks = "mesh.tensor";
inline constexpr llvm::StringLiteral kContextRanks = "mesh.context";
inline constexpr llvm::StringLiteral kRankSuffix = ".rank";

// `//` starts a comment in MLIR, so the IR spells the quotient `floordiv`.
enum class Spelling : uint8_t { Python, Mlir };

class Size {
 public:
  Size(int64_t value = 0) : offset_(value) {}  // NOLINT(google-explicit-constructor)
  explicit Size(const Term& term);
  explicit Size(const AtomRef& atom) : Size(Term{1, {atom}}) {}
  static Size symbol(llvm::StringRef name);
  // The `?` of hand-written IR, which shape inference replaces.
  static Size unknown() { return symbol("?"); }

  // The polynomial is the sum of terms(), highest degree first, and offset().
  llvm::ArrayRef<Term> terms() const {
    return terms_ ? llvm::ArrayRef(*terms_) : llvm::ArrayRef<Term>();
  }
  int64_t offset() const { return offset_; }

  bool isConstant() const { return !terms_; }
  // Whether it is the same for every batch: a constant, or a rank's share of one.
  bool isFixed() const;
  bool isUnknown() const { return contains("?"); }
  std::optional<int64_t> constant() const;
  // The atom that this Size is, if it is just one.
  AtomRef asAtom() const;
  // The name of the symbol that this Size is; otherwise empty.
  llvm::StringRef asSymbol() const;

  bool contains(llvm::StringRef symbol) const;
  // Visits every atom, nested ones first.
  void forEachAtom(llvm::function_ref<void(const AtomRef&)> visit) const;
  // The distinct symbols, in order of appearance.
  std::vector<std::string> symbols() const;

  // Rebuilds the expression from the inside out. `replace` sees each atom after its own operands
  // were rebuilt.
  Size rewrite(llvm::function_ref<std::optional<Size>(const AtomRef&)> replace) const;
  Size substitute(llvm::StringRef symbol, const Size& value) const;
  int64_t evaluate(llvm::function_ref<int64_t(llvm::StringRef)> valueOf) const;
  // The value at ordinary, fairly large sizes, on a rank that has the whole model. It ranks costs
  // and strides; it proves nothing.
  int64_t typical() const;

  // Writes this as slope*atom + rest, if neither part then mentions the atom.
  std::optional<std::pair<Size, Size>> linearIn(const AtomRef& atom) const;

  std::string str(Spelling spelling = Spelling::Python) const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size operator-(const Size& a) { return a * -1; }
  friend Size operator-(const Size& a, const Size& b) { return a + -b; }
  Size& operator+=(const Size& other) { return *this = *this + other; }
  Size& operator*=(const Size& other) { return *this = *this * other; }
  // A total order on spellings.
  friend int compare(const Size& a, const Size& b);
  friend bool operator==(const Size& a, const Size& b) { return compare(a, b) == 0; }
  friend llvm::hash_code hash_value(const Size& size);

 private:
  Size(std::vector<Term> terms, int64_t offset);

  int64_t offset_;
  std::shared_ptr<const std::vector<Term>> terms_;  // null, never empty
};

struct Atom {
  enum class Kind : uint8_t { Symbol, FloorDiv, Min, Max, Share };
  Kind kind;
  std::string name;  // of a symbol
  Size lhs, rhs;     // of the others
  llvm::hash_code hash;
};

int compare(const AtomRef& a, const AtomRef& b);

using Shape = llvm::SmallVector<Size, 4>;

Size floorDiv(const Size& a, const Size& b);
inline Size ceilDiv(const Size& a, const Size& b) { return floorDiv(a + b - 1, b); }
inline Size mod(const Size& a, const Size& b) { return a - b * floorDiv(a, b); }
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);
// Where `count` things are cut into runs of ceilDiv(count, ranks): how many this rank has, and the
// first of them. `ranks` is one of the mesh's symbols above.
Size share(const Size& count, const Size& ranks);
Size shareStart(const Size& count, const Size& ranks);
// a / b, if b divides a as a polynomial.
std::optional<Size> exactDiv(const Size& a, const Size& b);
// The greatest single term that divides both.
Size commonFactor(const Size& a, const Size& b);

Size product(llvm::ArrayRef<Size> sizes);
// An index's position in a row-major tensor, and the reverse.
Size linearize(llvm::ArrayRef<Size> index, llvm::ArrayRef<Size> shape);
Shape delinearize(Size position, llvm::ArrayRef<Size> shape);
std::string str(llvm::ArrayRef<Size> shape, Spelling spelling = Spelling::Python);

}  // namespace lockstep

#endif  // OPS_SIZE_SIZE_H_
