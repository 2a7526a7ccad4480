#include "tools/cli/inspect_memory.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/executor/predict_memory.h"
#include "runtime/plan/access.h"
#include "runtime/session/layout.h"
#include "tools/cli/inspect_commands.h"
#include "tools/cli/table.h"

namespace lockstep::cli {
namespace {

using runtime::FormatBytes;
using runtime::Invalid;
using runtime::Printable;
using runtime::Quoted;
using runtime::TextOf;

// For each symbol, the value that the user gave it.
using Given = std::vector<std::optional<int64_t>>;

bool IsUsersToGive(const plan::Symbol& symbol) {
  return symbol.kind() == plan::SymbolKind::Input || symbol.kind() == plan::SymbolKind::Data;
}

bool CountsRows(const plan::Program& program, const plan::Symbol& symbol) {
  return symbol.kind() == plan::SymbolKind::Input &&
         std::cmp_equal(program.inputs()->Get(symbol.input())->batch_axis(), symbol.axis());
}

absl::StatusOr<Given> ReadSizes(const plan::Program& program, const InspectOptions& options) {
  const auto& symbols = *program.symbols();
  Given given(symbols.size());
  std::vector<std::string> names;
  for (uint32_t i = 0; i < symbols.size(); ++i) {
    if (IsUsersToGive(*symbols.Get(i))) names.push_back(symbols.Get(i)->name()->str());
    if (CountsRows(program, *symbols.Get(i))) given[i] = options.batch_size;
  }
  for (const std::string& assignment : options.sizes) {
    const size_t equals = assignment.rfind('=');
    const std::string name = assignment.substr(0, equals);
    int64_t value = 0;
    if (equals == std::string::npos || !absl::SimpleAtoi(assignment.substr(equals + 1), &value) ||
        value < 0) {
      return Invalid("--size needs NAME=N with a whole number, not ", Quoted(assignment));
    }
    if (std::ranges::count(names, name) == 0) {
      return Invalid("the plan has no size ", Quoted(name), "; it has ",
                     runtime::QuotedList(names));
    }
    for (uint32_t i = 0; i < symbols.size(); ++i) {
      if (TextOf(symbols.Get(i)->name()) != name) continue;
      if (given[i].value_or(value) != value) {
        return Invalid("the size ", Quoted(name), " is given two different values");
      }
      given[i] = value;
    }
  }
  return given;
}

// Says which flags are missing, or nothing if none is.
std::string AskForSizes(const plan::Program& program, const Given& given) {
  Table table({"flag", "meaning"});
  bool missing = false;
  for (uint32_t i = 0; i < given.size(); ++i) {
    const plan::Symbol& symbol = *program.symbols()->Get(i);
    if (given[i] || !IsUsersToGive(symbol)) continue;
    missing = true;
    const std::string meaning = MeaningOf(program, symbol) +
                                (CountsRows(program, symbol) ? "; the same as --batch-size N" : "");
    table.Add({absl::StrCat("--size ", TextOf(symbol.name()), "=N"), meaning});
  }
  return missing ? "\nPeak memory depends on these sizes; give them to see it\n" + table.Format()
                 : "";
}

// The rows of the batch that the symbols describe, if the program would accept it.
absl::StatusOr<int64_t> CheckedRows(const plan::Program& program, std::span<const int64_t> symbols,
                                    std::optional<int64_t> batch_size) {
  runtime::Sizes sizes(program);
  LOCKSTEP_RETURN_IF_ERROR(sizes.Bind(symbols, {}));
  std::optional<int64_t> rows = batch_size;
  for (const plan::Input* input : *program.inputs()) {
    if (input->batch_axis() < 0) continue;
    const int64_t own = sizes[input->shape()->Get(input->batch_axis())->size()];
    if (rows.value_or(own) != own) {
      return Invalid("input ", Quoted(TextOf(input->name())), " has shape ",
                     runtime::FormatExtents(*input->shape()), ", so ", runtime::CountOf(own, "row"),
                     " and not ", *rows);
    }
    rows = own;
  }
  if (rows.value_or(1) < 1) return Invalid("a batch needs at least one row");
  LOCKSTEP_RETURN_IF_ERROR(sizes.Bind(symbols, {0, rows.value_or(1)}));
  for (const plan::Condition* condition : *program.conditions()) {
    LOCKSTEP_RETURN_IF_ERROR(sizes.Require(*condition));
  }
  return rows.value_or(1);
}

}  // namespace

absl::StatusOr<MemoryReport> DescribeMemory(const plan::Program& program,
                                            const InspectOptions& options) {
  LOCKSTEP_ASSIGN_OR_RETURN(
      const auto layout,
      runtime::Layout::Parse(options.devices, options.split, program.target()->backend()));
  LOCKSTEP_ASSIGN_OR_RETURN(const Given given, ReadSizes(program, options));
  if (std::string request = AskForSizes(program, given); !request.empty()) {
    return MemoryReport{std::move(request)};
  }

  std::vector<int64_t> symbols;
  std::vector<std::string> values;
  for (uint32_t i = 0; i < given.size(); ++i) {
    const plan::Symbol& symbol = *program.symbols()->Get(i);
    symbols.push_back(given[i].value_or(0));
    if (IsUsersToGive(symbol)) {
      values.push_back(absl::StrCat(Printable(TextOf(symbol.name())), " = ", symbols.back()));
    }
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t rows, CheckedRows(program, symbols, options.batch_size));
  const std::vector<runtime::RowRange> ranges = layout.Split(rows);

  Table table({"device", ">threads", ">rows", ">peak", ">in bytes", ">reserved"});
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    LOCKSTEP_ASSIGN_OR_RETURN(const auto device, layout.OpenDevice(rank));
    LOCKSTEP_ASSIGN_OR_RETURN(
        const runtime::MemoryStats memory,
        runtime::PredictMemory(program, symbols, ranges[rank], *device, layout.PlaceOf(rank)));
    table.Add({layout.DeviceName(rank), absl::StrCat(layout.ThreadsARank()),
               runtime::FormatCount(ranges[rank].count), FormatBytes(memory.peak_in_use),
               runtime::FormatCount(memory.peak_in_use), FormatBytes(memory.peak_reserved)});
  }
  runtime::Sizes sizes(program);
  LOCKSTEP_RETURN_IF_ERROR(sizes.Bind(symbols, ranges[0]));
  for (uint32_t i = 0; i < symbols.size(); ++i) {
    if (program.symbols()->Get(i)->kind() != plan::SymbolKind::Data) continue;
    LOCKSTEP_RETURN_IF_ERROR(sizes.SetDataSymbol(i, symbols[i]));
  }
  return MemoryReport{absl::StrCat("\nPeak memory", values.empty() ? "" : " with ",
                                   absl::StrJoin(values, ", "), "\n", table.Format()),
                      std::move(sizes)};
}

}  // namespace lockstep::cli
