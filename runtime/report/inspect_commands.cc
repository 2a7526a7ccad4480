#include "runtime/report/inspect_commands.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"
#include "runtime/plan/stages.h"
#include "runtime/report/table.h"

namespace lockstep::runtime {
namespace {

using plan::SizeOp;

// Sizes share operands, so spelling one in full could take exponential room.
constexpr int kMaxSpelledDepth = 8;

// How tightly the surroundings of an expression bind.
enum class Within : uint8_t { kSum, kProduct, kDivisor };

std::string Spell(const plan::Program& program, int64_t size, Within within = Within::kSum,
                  int depth = 0) {
  const plan::SizeNode& node = *program.sizes()->Get(size);
  if (node.op() == SizeOp::Constant) return absl::StrCat(node.a());
  if (node.op() == SizeOp::Symbol) return program.symbols()->Get(node.a())->name()->str();
  if (depth == kMaxSpelledDepth) return "...";
  const auto join = [&](Within left, std::string_view sign, Within right, bool bracket) {
    const std::string text = absl::StrCat(Spell(program, node.a(), left, depth + 1), sign,
                                          Spell(program, node.b(), right, depth + 1));
    return bracket ? absl::StrCat("(", text, ")") : text;
  };
  switch (node.op()) {
    case SizeOp::Add:
      return join(Within::kSum, "+", Within::kSum, within != Within::kSum);
    case SizeOp::Multiply:
      return join(Within::kProduct, "*", Within::kProduct, within == Within::kDivisor);
    case SizeOp::FloorDivide:
      return join(Within::kProduct, "//", Within::kDivisor, within != Within::kSum);
    case SizeOp::Min:
      return "min" + join(Within::kSum, ", ", Within::kSum, true);
    case SizeOp::Max:
      return "max" + join(Within::kSum, ", ", Within::kSum, true);
    default:
      return join(Within::kSum, node.op() == SizeOp::Equal ? "==" : "<=", Within::kSum, true);
  }
}

}  // namespace

std::string Shortened(std::string text) {
  constexpr size_t kMaxLength = 64;
  if (text.size() > kMaxLength) text.replace(kMaxLength - 3, std::string::npos, "...");
  return text;
}

std::string SpellProduct(const plan::Program& program, std::span<const uint32_t> sizes) {
  const Within within = sizes.size() > 1 ? Within::kProduct : Within::kSum;
  return absl::StrJoin(sizes, "*", [&](std::string* text, uint32_t size) {
    text->append(Spell(program, size, within));
  });
}

int64_t WholeNumber(double amount) { return std::llround(std::clamp(amount, -0x1p62, 0x1p62)); }

std::pair<std::string, std::string> DescribeCall(const plan::Program& program,
                                                 const plan::Command& command,
                                                 const std::optional<Sizes>& sizes) {
  const auto spell = [&](std::span<const uint32_t> first,
                         std::initializer_list<uint32_t> more = {}) {
    std::vector<uint32_t> shape(first.begin(), first.end());
    shape.insert(shape.end(), more);
    const auto extent = [&](std::string* text, uint32_t size) {
      text->append(sizes && HasMesh(program) ? absl::StrCat((*sizes)[size]) : Spell(program, size));
    };
    return absl::StrCat("[", absl::StrJoin(shape, ", ", extent), "]");
  };
  if (const plan::MatMul* matmul = command.action_as_MatMul()) {
    const auto batch = SpanOf(matmul->batch());
    constexpr std::array kEpilogues = {"", ", with GELU", ", with GELU's slope", ", with a's sums",
                                       ", with b's sums"};
    return {"matmul", absl::StrCat(spell(batch, {matmul->m(), matmul->k()}), " @ ",
                                   spell(batch, {matmul->k(), matmul->n()}),
                                   kEpilogues[static_cast<size_t>(matmul->epilogue())],
                                   matmul->addend() >= 0 ? ", added to a tensor" : "")};
  }
  if (const plan::Attention* attention = command.action_as_Attention()) {
    return {SpanOf(attention->gradients()).empty() ? "attention" : "attention gradient",
            spell({}, {attention->batch(), attention->heads(), attention->queries(),
                       attention->keys(), attention->width()})};
  }
  if (const plan::Assign* assign = command.action_as_Assign()) {
    return {"assignment", spell({}, {assign->rows(), assign->targets(), assign->queries()})};
  }
  if (const plan::Routine* routine = command.action_as_Routine()) {
    constexpr std::array kNames = {"FFT",      "inverse FFT", "real FFT", "inverse real FFT",
                                   "Cholesky", "LU",          "LU solve", "triangular solve",
                                   "QR",       "eigh",        "SVD"};
    return {kNames.at(static_cast<size_t>(routine->kind())),
            routine->kind() <= plan::RoutineKind::InverseRealFft
                ? spell({}, {routine->batch(), routine->rows()})
                : spell({}, {routine->batch(), routine->rows(), routine->columns()})};
  }
  const plan::Convolution* convolution = command.action_as_Convolution();
  if (convolution == nullptr) return {};
  constexpr std::array kKinds = {"convolution", "input gradient", "filter gradient"};
  std::string shapes = absl::StrCat(spell(SpanOf(convolution->input_shape())), " * ",
                                    spell(SpanOf(convolution->filter_shape())));
  if (const auto strides = SpanOf(convolution->strides()); std::ranges::max(strides) > 1) {
    absl::StrAppend(&shapes, ", stride ", absl::StrJoin(strides, "x"));
  }
  if (convolution->groups() > 1) absl::StrAppend(&shapes, ", ", convolution->groups(), " groups");
  return {kKinds[static_cast<size_t>(convolution->kind())], shapes};
}

std::pair<std::string, std::string> DescribeWork(const plan::Program& program,
                                                 const plan::Command& command,
                                                 const std::optional<Sizes>& sizes) {
  if (command.action_as_Copy()) return {"copy", ""};
  const plan::Launch* launch = command.action_as_Launch();
  if (launch == nullptr) return DescribeCall(program, command, sizes);
  const plan::Kernel& kernel = *program.kernels()->Get(launch->kernel());
  return {kernel.name()->str(), std::string(TextOf(kernel.summary()))};
}

std::string ShortLine(const plan::Source* source) {
  const std::string line = FormatLine(source);
  return line.substr(line.rfind('/') + 1);
}

std::string MeaningOf(const plan::Program& program, const plan::Symbol& symbol) {
  switch (symbol.kind()) {
    case plan::SymbolKind::Input:
      return absl::StrCat("axis ", symbol.axis(), " of input ",
                          Quoted(TextOf(program.inputs()->Get(symbol.input())->name())),
                          symbol.ragged() ? "; ragged, so each process has its own" : "");
    case plan::SymbolKind::LocalRows:
      return "how many of the batch's rows one device holds";
    case plan::SymbolKind::FirstRow:
      return "the first row that one device holds";
    case plan::SymbolKind::Ranks:
      if (!HasMesh(program)) return "how many devices there are";
      return absl::StrCat("how many devices lie along the ", NameOf(symbol.over()), " axis");
    case plan::SymbolKind::Rank:
      if (!HasMesh(program)) return "which of them one device is";
      return absl::StrCat("one device's place along the ", NameOf(symbol.over()), " axis");
    case plan::SymbolKind::Data:
      break;
  }
  for (const plan::Command* command : *program.commands()) {
    const plan::Repeat* repeat = command->action_as_Repeat();
    if (repeat == nullptr) continue;
    if (program.symbols()->Get(repeat->count()) == &symbol)
      return "how many rows one micro-batch or block has";
    if (program.symbols()->Get(repeat->offset()) == &symbol)
      return "the first of them, among one device's";
  }
  return "a size that the data decides, as one device sees it";
}

std::string DescribeKernels(const plan::Program& program) {
  struct Use {
    int64_t launches = 0;
    std::string first_line;
  };
  std::vector<Use> uses(program.kernels()->size());
  int64_t launches = 0;
  for (const plan::Command* command : *program.commands()) {
    const plan::Launch* launch = command->action_as_Launch();
    if (launch == nullptr) continue;
    Use& use = uses[launch->kernel()];
    if (use.first_line.empty()) use.first_line = ShortLine(command->source());
    ++use.launches;
    ++launches;
  }
  Table table({"name", ">launches", "source", "ops"});
  for (uint32_t i = 0; i < uses.size(); ++i) {
    const plan::Kernel& kernel = *program.kernels()->Get(i);
    table.Add({kernel.name()->str(), FormatCount(uses[i].launches), uses[i].first_line,
               Shortened(std::string(TextOf(kernel.summary())))});
  }
  return absl::StrCat("\nKernels: ", uses.size(), ", in ", CountOf(launches, "launch"), " a step, ",
                      FormatBytes(program.code()->size()), " of code\n", table.Format());
}

std::string DescribeLibraryCalls(const plan::Program& program, const std::optional<Sizes>& sizes) {
  using Call = std::array<std::string, 3>;  // kind, source, shapes
  std::map<Call, int64_t> counts;
  std::vector<Call> order;
  int64_t total = 0;
  for (const plan::Command* command : *program.commands()) {
    const auto [kind, shapes] = DescribeCall(program, *command, sizes);
    if (kind.empty()) continue;
    const Call call = {kind, ShortLine(command->source()),
                       HasMesh(program) ? Shortened(shapes) : shapes};
    if (counts[call]++ == 0) order.push_back(call);
    ++total;
  }
  Table table({"kind", ">calls", "source", "shapes on one device"});
  for (const Call& call : order) table.Add({call[0], FormatCount(counts[call]), call[1], call[2]});
  return absl::StrCat("\nLibrary calls: ", FormatCount(total), " a step\n", table.Format());
}

}  // namespace lockstep::runtime
