#include "compiler/import/guards.h"

#include <cmath>

#include "compiler/import/expression.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

namespace lockstep::pt2 {
namespace {

using llvm::StringRef;
using Steps = llvm::ArrayRef<std::string>;

// PyTorch's kernels choose 32-bit indices below this; ours do not.
constexpr int64_t kIndexLimit = INT32_MAX - 1;
constexpr double kTrials = 2048;
constexpr size_t kMaxSymbols = 6;

// ---------------------------------------------------------------------------------------- names

bool leadsTo(Steps steps, const Path& path) {
  return std::ranges::equal(steps, path, [](const std::string& step, const PathStep& place) {
    return step == place.key || step == std::to_string(place.index);
  });
}

Object findInput(const ExportedProgram& program, llvm::ArrayRef<Object> arguments, Steps steps) {
  std::vector<std::vector<std::string>> spellings = {steps.vec()};
  if (steps.size() >= 2) {
    // The signature calls an item of *args "args_0", and an item of **kwargs by its key.
    spellings.push_back(steps.drop_front().vec());
    spellings.back()[0] = steps[0] + "_" + steps[1];
    spellings.push_back(steps.drop_front().vec());
  }
  const bool flat = steps.size() == 2 && steps[0] == "flat_args";
  for (const std::vector<std::string>& spelling : spellings) {
    size_t place = 0;
    for (auto [spec, argument] : llvm::zip(program.inputs, arguments)) {
      if (spec.kind != InputSpec::Kind::User) continue;
      if (flat ? steps[1] == std::to_string(place++) : leadsTo(spelling, spec.path))
        return argument;
    }
  }
  throw ProgramError("there is no input " + llvm::join(steps, "."));
}

Object findLocal(const ExportedProgram& program, llvm::ArrayRef<Object> arguments, Steps steps) {
  if (steps.size() < 3 || steps[steps.size() - 2] != "size()") {
    return findInput(program, arguments, steps);
  }
  const Object input = findInput(program, arguments, steps.drop_back(2));
  int64_t axis = 0;
  expect(input.isTensor() && llvm::to_integer(steps.back(), axis), "only a tensor has sizes");
  return input.tensor.dim(axis);
}

// -------------------------------------------------------------------------------------- waiving

// What a condition is made of.
struct Ingredients {
  explicit Ingredients(const Condition& condition) {
    condition.forEachSize([&](const Size& size) {
      addNumbers(size);
      size.forEachAtom([&](const AtomRef& atom) {
        if (llvm::is_contained(atoms, Size(atom))) return;
        atoms.emplace_back(atom);
        if (atom->kind == Atom::Kind::Symbol) symbols.push_back(atom->name);
        addNumbers(atom->lhs);
        addNumbers(atom->rhs);
      });
    });
  }

  void addNumbers(const Size& size) {
    auto add = [&](int64_t number) {
      if (number > -kIndexLimit && number < kIndexLimit) numbers.insert(std::abs(number));
    };
    add(size.offset());
    for (const Term& term : size.terms()) add(term.coefficient);
  }

  std::vector<Size> atoms;
  std::vector<std::string> symbols;
  std::set<int64_t, std::greater<>> numbers;
};

// `count` values of at least 2 for a symbol, first those at which a condition is likely to turn.
std::vector<int64_t> trialValues(const Ingredients& parts, int64_t hint, size_t count) {
  llvm::SetVector<int64_t, std::vector<int64_t>> values;
  auto add = [&](int64_t value) {
    if (value >= 2 && value <= kIndexLimit && values.size() < count) values.insert(value);
  };
  for (const int64_t value : {int64_t{2}, int64_t{3}, hint}) add(value);
  for (const int64_t number : parts.numbers) {
    for (const int64_t near : {number + 1, number, number - 1}) add(near);
  }
  for (const int64_t a : parts.numbers) {
    for (const int64_t b : parts.numbers) {
      add(a * b);
      if (b != 0) add(a / b);
    }
  }
  for (int64_t value = 4; values.size() < count; ++value) add(value);
  return values.takeVector();
}

class Waiver {
 public:
  Waiver(Context& context, const ExportedProgram& program) : context_(context) {
    auto add = [&](StringRef source) {
      const std::optional<Size> extent = archiveSize(context, source);
      if (extent && !extent->isConstant() && context.hint(*extent)) extents_.push_back(*extent);
    };
    for (const std::string& source : context.archiveExtents()) add(source);
    // The n of an input's extent 2*n.
    for (const std::string& source : llvm::make_first_range(program.ranges)) add(source);
  }

  // A guard is about the extents that are made of its own atoms. A range, which PyTorch has solved
  // for a symbol, is about all those made of that symbol.
  bool waives(const Condition& condition, bool solved) const {
    const Ingredients parts(condition);
    const size_t rank = parts.symbols.size();
    std::vector<int64_t> hints;
    for (const std::string& symbol : parts.symbols) {
      if (const auto hint = context_.hint(Size::symbol(symbol))) hints.push_back(*hint);
    }
    if (rank == 0 || rank > kMaxSymbols || hints.size() != rank) return false;

    std::vector<int64_t> point;
    auto valueOf = [&](StringRef symbol) {
      return point[llvm::find(parts.symbols, symbol) - parts.symbols.begin()];
    };
    bool failsAtSmallInput = false;
    for (const int64_t small : {0, 1}) {
      for (size_t which = 0; which <= rank; ++which) {
        point = which < rank ? hints : std::vector(rank, small);
        point[which % rank] = small;
        // Python would not have divided by 0.
        failsAtSmallInput |=
            !condition.evaluate(valueOf) || llvm::any_of(parts.atoms, [&](const Size& atom) {
              return atom.asAtom()->kind == Atom::Kind::FloorDiv &&
                     atom.asAtom()->rhs.evaluate(valueOf) == 0;
            });
      }
    }

    const std::vector<Size> extents = extentsMadeOf(parts, solved);
    const auto count = static_cast<size_t>(std::pow(kTrials, 1 / static_cast<double>(rank)));
    std::vector<std::vector<int64_t>> values;
    size_t points = 1;
    for (const int64_t hint : hints) {
      values.push_back(trialValues(parts, hint, count));
      points *= count;
    }
    bool fails = false;
    bool failsAtOne = false;
    for (size_t trial = 0; trial < points; ++trial) {
      for (size_t i = 0, digits = trial; i < rank; ++i, digits /= count) {
        point[i] = values[i][digits % count];
      }
      if (condition.evaluate(valueOf)) continue;
      int64_t least = INT64_MAX;
      for (const Size& extent : extents) least = std::min(least, extent.evaluate(valueOf));
      if (least > 1) return false;
      fails = true;
      failsAtOne |= least == 1;
    }
    // `t > 10` beside an extent t - 10 rules out no 1, so it is the user's.
    return fails ? failsAtOne : failsAtSmallInput;
  }

 private:
  std::vector<Size> extentsMadeOf(const Ingredients& parts, bool solved) const {
    std::vector<Size> extents;
    for (const Size& extent : extents_) {
      bool own = true;
      extent.forEachAtom([&](const AtomRef& atom) {
        own &= llvm::is_contained(parts.atoms, Size(atom)) ||
               (solved && atom->kind != Atom::Kind::Symbol);
      });
      if (own) extents.push_back(extent);
    }
    return extents;
  }

  Context& context_;
  std::vector<Size> extents_;
};

bool limitsIndexWidth(const Condition& condition) {
  auto huge = [](const Size& size) { return size.constant().value_or(0) >= kIndexLimit; };
  if (condition.kind == Condition::Kind::NotEqual)
    return huge(condition.lhs) || huge(condition.rhs);
  return condition.kind == Condition::Kind::LessEqual && huge(condition.rhs);
}

// A remainder, a - b*(a // b), has a symbol both inside and outside a quotient.
bool testsRemainder(const Condition& condition) {
  const Size gap = condition.lhs - condition.rhs;
  return llvm::any_of(gap.terms(), [&](const Term& term) {
    const Atom& atom = *term.atoms.front();
    return atom.kind == Atom::Kind::FloorDiv && (gap - Size(term) - atom.lhs).isConstant();
  });
}

StringRef reasonFor(const Condition& condition) {
  if (testsRemainder(condition)) {
    return "export fixed this remainder, as it does for pooling; lockstep.export leaves it free";
  }
  return condition.kind == Condition::Kind::Equal
             ? "the model needs these sizes to agree, as they did at export"
             : "the model was exported under this condition, and may take another path without it";
}

void requireUnlessWaived(Context& context, const Waiver& waiver, const Condition& condition) {
  if (condition.kind == Condition::Kind::All) {
    for (const Condition& part : condition.parts) requireUnlessWaived(context, waiver, part);
  } else if (!limitsIndexWidth(condition) && !waiver.waives(condition, /*solved=*/false)) {
    context.require(condition, reasonFor(condition));
  }
}

Condition conditionOf(Context& context, StringRef source, Locals locals = nullptr) {
  try {
    return context.toCondition(evaluate(context, source, locals));
  } catch (const ProgramError& error) {
    throw ProgramError("the condition `" + source.take_front(300) +
                       "` on its inputs is not understood: " + error.what());
  }
}

void requireListed(Context& context, const Waiver& waiver, llvm::ArrayRef<Guard> guards) {
  Builder& b = context.builder();
  const mlir::Location before = b.location();
  for (const Guard& guard : guards) {
    b.setLocation(makeLocation(b.getContext(), guard.source));
    const Condition condition = conditionOf(context, guard.condition);
    if (guard.branch) {
      context.require(
          condition,
          "the model goes another way at that size, and the graph has only the example's way; "
          "avoid such batches, or rewrite the line so that it does not test the size");
    } else {
      requireUnlessWaived(context, waiver, condition);
    }
  }
  b.setLocation(before);
}

}  // namespace

void requireGuards(Context& context, const ExportedProgram& program,
                   llvm::ArrayRef<Object> arguments) {
  const Waiver waiver(context, program);
  if (program.annotations) return requireListed(context, waiver, program.annotations->guards);
  for (const auto& [source, range] : program.ranges) {
    // The graph has its own assertions for sizes that depend on data.
    const std::optional<Size> size = archiveSize(context, source);
    if (!size || !context.hint(*size)) continue;
    const char* reason = "the model was exported for sizes in this range";
    if (range.lower > 2 && !waiver.waives(lessEqual(*range.lower, *size), /*solved=*/true)) {
      context.require(lessEqual(*range.lower, *size), reason);
    }
    if (range.upper && *range.upper < kIndexLimit) {
      context.require(lessEqual(*size, *range.upper), reason);
    }
  }

  auto locals = [&](Steps steps) { return findLocal(program, arguments, steps); };
  for (const StringRef guard : program.guards) {
    // Inputs arrive row-major, whatever the example's layout was.
    if (guard.contains(".stride(") || guard.contains(".storage_offset(")) continue;
    requireUnlessWaived(context, waiver, conditionOf(context, guard, locals));
  }
}

}  // namespace lockstep::pt2
