#include "compiler/plan/size_table.h"

#include "ops/core/shape_inference.h"

namespace lockstep {

using plan::SizeOp;

uint32_t SizeTable::declare(llvm::StringRef name, plan::SymbolKind kind, uint32_t input,
                            uint32_t axis) {
  const auto [entry, fresh] = symbols_.try_emplace(name, program_.symbols.size());
  if (fresh) {
    program_.symbols.push_back(std::make_unique<plan::SymbolT>(
        plan::SymbolT{.name = name.str(), .kind = kind, .input = input, .axis = axis}));
  }
  return entry->second;
}

void SizeTable::declareRanks(llvm::StringRef ranks, llvm::StringRef rank, plan::MeshAxis over) {
  for (const uint32_t symbol :
       {declare(ranks, plan::SymbolKind::Ranks), declare(rank, plan::SymbolKind::Rank)})
    program_.symbols[symbol]->over = over;
}

uint32_t SizeTable::node(SizeOp op, int64_t a, int64_t b) {
  const auto [entry, fresh] = nodes_.try_emplace({op, a, b}, program_.sizes.size());
  if (fresh) program_.sizes.emplace_back(op, a, b);
  return entry->second;
}

uint32_t SizeTable::atom(const Atom& atom) {
  if (atom.kind == Atom::Kind::Symbol) {
    expect(symbols_.contains(atom.name), "the size '" + atom.name + "' has no value here");
    return node(SizeOp::Symbol, symbols_.at(atom.name));
  }
  if (atom.kind == Atom::Kind::Share)
    return (*this)(min(ceilDiv(atom.lhs, atom.rhs), atom.lhs - shareStart(atom.lhs, atom.rhs)));
  const SizeOp op = atom.kind == Atom::Kind::FloorDiv ? SizeOp::FloorDivide
                    : atom.kind == Atom::Kind::Min    ? SizeOp::Min
                                                      : SizeOp::Max;
  const uint32_t lhs = (*this)(atom.lhs);
  return node(op, lhs, (*this)(atom.rhs));
}

uint32_t SizeTable::operator()(const Size& size) {
  std::optional<uint32_t> sum;
  auto join = [&](std::optional<uint32_t>& total, SizeOp op, uint32_t next) {
    return *(total = total ? node(op, *total, next) : next);
  };
  for (const Term& term : size.terms()) {
    std::optional<uint32_t> product;
    uint32_t value = 0;
    for (const AtomRef& factor : term.atoms) value = join(product, SizeOp::Multiply, atom(*factor));
    if (term.coefficient != 1)
      value = join(product, SizeOp::Multiply, node(SizeOp::Constant, term.coefficient));
    join(sum, SizeOp::Add, value);
  }
  return sum && size.offset() == 0 ? *sum
                                   : join(sum, SizeOp::Add, node(SizeOp::Constant, size.offset()));
}

std::vector<uint32_t> SizeTable::operator()(llvm::ArrayRef<Size> sizes) {
  std::vector<uint32_t> nodes;
  for (const Size& size : sizes) nodes.push_back((*this)(size));
  return nodes;
}

uint32_t SizeTable::operator()(const Condition& condition) {
  using Kind = Condition::Kind;
  if (!condition.isComparison()) {
    const bool all = condition.kind == Kind::All;
    uint32_t result = node(SizeOp::Constant, all ? 1 : 0);
    for (const Condition& part : condition.parts)
      result = node(all ? SizeOp::Min : SizeOp::Max, result, (*this)(part));
    return result;
  }
  const uint32_t lhs = (*this)(condition.lhs);
  const uint32_t holds = node(condition.kind == Kind::LessEqual ? SizeOp::LessEqual : SizeOp::Equal,
                              lhs, (*this)(condition.rhs));
  return condition.kind == Kind::NotEqual ? node(SizeOp::Equal, holds, node(SizeOp::Constant, 0))
                                          : holds;
}

}  // namespace lockstep
