#include "runtime/executor/sizes.h"

#include <algorithm>
#include <set>

#include "runtime/base/status.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {
namespace {

using plan::SizeOp;

// Returns false if the result overflows.
bool Apply(SizeOp op, int64_t a, int64_t b, int64_t& result) {
  switch (op) {
    case SizeOp::Add:
      return !__builtin_add_overflow(a, b, &result);
    case SizeOp::Multiply:
      return !__builtin_mul_overflow(a, b, &result);
    case SizeOp::FloorDivide:
      if (b == -1) return !__builtin_mul_overflow(a, b, &result);
      result = b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
      return true;
    case SizeOp::Min:
      result = std::min(a, b);
      return true;
    case SizeOp::Max:
      result = std::max(a, b);
      return true;
    case SizeOp::Equal:
      result = a == b ? 1 : 0;
      return true;
    case SizeOp::LessEqual:
      result = a <= b ? 1 : 0;
      return true;
    case SizeOp::Constant:
    case SizeOp::Symbol:
      break;
  }
  return false;
}

}  // namespace

Sizes::Sizes(const plan::Program& program, MeshPlace place)
    : program_(program),
      place_(place),
      symbols_(program.symbols()->size()),
      values_(program.sizes()->size()) {}

absl::Status Sizes::Bind(std::span<const int64_t> symbols, RowRange rows) {
  for (uint32_t symbol = 0; symbol < symbols_.size(); ++symbol) {
    const plan::Symbol& described = *program_.symbols()->Get(symbol);
    switch (described.kind()) {
      case plan::SymbolKind::Input:
        Assign(symbol, symbols[symbol]);
        break;
      case plan::SymbolKind::LocalRows:
        Assign(symbol, rows.count);
        break;
      case plan::SymbolKind::FirstRow:
        Assign(symbol, rows.first);
        break;
      case plan::SymbolKind::Ranks:
        Assign(symbol, place_.Along(described.over()).ranks);
        break;
      case plan::SymbolKind::Rank:
        Assign(symbol, place_.Along(described.over()).rank);
        break;
      case plan::SymbolKind::Data:
        Assign(symbol, 0);
        break;
    }
  }
  return Evaluate();
}

absl::Status Sizes::SetDataSymbol(uint32_t symbol, int64_t value) {
  Assign(symbol, value);
  return Evaluate();
}

absl::Status Sizes::Restore(std::span<const int64_t> symbols) {
  for (uint32_t symbol = 0; symbol < symbols_.size(); ++symbol) Assign(symbol, symbols[symbol]);
  return Evaluate();
}

absl::StatusOr<int64_t> Sizes::CountTrips(const plan::Repeat& repeat) const {
  const int64_t step = values_[repeat.step()];
  if (step < 1) return absl::InternalError("the plan repeats commands for no rows at a time");
  const int64_t rows = values_[repeat.rows()];
  return rows <= 0 ? 0 : (rows - 1) / step + 1;
}

absl::StatusOr<bool> Sizes::EnterRepeat(const plan::Repeat& repeat, int64_t offset) {
  LOCKSTEP_RETURN_IF_ERROR(CountTrips(repeat).status());
  const int64_t step = values_[repeat.step()];
  if (offset >= values_[repeat.rows()]) return false;
  Assign(repeat.count(), std::min(step, values_[repeat.rows()] - offset));
  Assign(repeat.offset(), offset);
  LOCKSTEP_RETURN_IF_ERROR(Evaluate());
  return true;
}

void Sizes::Assign(uint32_t symbol, int64_t value) {
  stale_ = stale_ || symbols_[symbol] != value;
  symbols_[symbol] = value;
}

absl::Status Sizes::Evaluate() {
  if (!stale_) return absl::OkStatus();
  ++version_;
  const auto& nodes = *program_.sizes();
  for (uint32_t size = 0; size < values_.size(); ++size) {
    const plan::SizeNode& node = *nodes.Get(size);
    if (node.op() == SizeOp::Constant) {
      values_[size] = node.a();
    } else if (node.op() == SizeOp::Symbol) {
      values_[size] = symbols_[node.a()];
    } else if (!Apply(node.op(), values_[node.a()], values_[node.b()], values_[size])) {
      return absl::OutOfRangeError("a size is too large to count, with " + DescribeSymbols(size));
    }
  }
  stale_ = false;
  return absl::OkStatus();
}

absl::Status Sizes::Require(const plan::Condition& condition) const {
  if (values_[condition.holds()] != 0) return absl::OkStatus();
  std::string message = absl::StrCat("the model needs ", TextOf(condition.text()));
  if (const std::string values = DescribeSymbols(condition.holds()); !values.empty()) {
    absl::StrAppend(&message, ", but ", values);
  }
  return Invalid(AtSource(condition.source(), message, TextOf(condition.reason())));
}

std::string Sizes::DescribeSymbols(uint32_t size) const {
  std::string text;
  for (const uint32_t symbol : SymbolsIn(program_, size)) {
    absl::StrAppend(&text, text.empty() ? "" : ", ",
                    TextOf(program_.symbols()->Get(symbol)->name()), " = ", symbols_[symbol]);
  }
  return text;
}

std::vector<uint32_t> SymbolsIn(const plan::Program& program, uint32_t size) {
  std::set<uint32_t> symbols;
  // Operands come first, so taking the last each time visits no node twice.
  for (std::set<int64_t> pending = {size}; !pending.empty();) {
    const plan::SizeNode& node =
        *program.sizes()->Get(pending.extract(std::prev(pending.end())).value());
    if (node.op() == SizeOp::Symbol) {
      symbols.insert(node.a());
    } else if (node.op() != SizeOp::Constant) {
      pending.insert({node.a(), node.b()});
    }
  }
  return {symbols.begin(), symbols.end()};
}

bool IsRagged(const plan::Program& program, uint32_t size) {
  return std::ranges::any_of(SymbolsIn(program, size), [&](uint32_t symbol) {
    return program.symbols()->Get(symbol)->ragged();
  });
}

}  // namespace lockstep::runtime
