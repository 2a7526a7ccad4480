#include "runtime/report/forecast.h"

#include <algorithm>
#include <map>
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/report/inspect_commands.h"
#include "runtime/report/table.h"
#include "runtime/session/choose_mesh.h"

namespace lockstep::runtime {
namespace {

// More than this are refused by the assignment anyway.
constexpr int64_t kMostRanks = 2048;

// For each symbol, the value that the user gave it.
using Given = std::vector<std::optional<int64_t>>;

bool IsUsersToGive(const plan::Program& program, uint32_t index) {
  const plan::SymbolKind kind = program.symbols()->Get(index)->kind();
  const bool counts_rounds =
      std::ranges::any_of(*program.commands(), [&](const plan::Command* command) {
        const plan::Repeat* repeat = command->action_as_Repeat();
        return repeat != nullptr && (repeat->offset() == index || repeat->count() == index);
      });
  return kind == plan::SymbolKind::Input || (kind == plan::SymbolKind::Data && !counts_rounds);
}

// Whether each symbol has a value, or a bound, without the user.
std::vector<bool> FindSettled(const plan::Program& program) {
  std::vector<bool> settled;
  for (const plan::Symbol* symbol : *program.symbols())
    settled.push_back(symbol->kind() != plan::SymbolKind::Input);
  for (const plan::Command* command : *program.commands()) {
    const plan::ReadSize* read = command->action_as_ReadSize();
    if (read != nullptr && read->bound() < 0) settled[read->symbol()] = false;
  }
  return settled;
}

absl::StatusOr<Given> ReadSizes(const plan::Program& program, const ForecastOptions& options) {
  const auto& symbols = *program.symbols();
  Given given(symbols.size());
  std::vector<std::string> names;
  for (uint32_t i = 0; i < symbols.size(); ++i) {
    if (IsUsersToGive(program, i)) names.push_back(symbols.Get(i)->name()->str());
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
      return Invalid("the plan has no size ", Quoted(name), "; it has ", QuotedList(names));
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

// The rows of the batch that the symbols describe, if the program would accept it.
absl::StatusOr<int64_t> CheckedRows(const plan::Program& program, std::span<const int64_t> symbols,
                                    std::optional<int64_t> batch_size, MeshShape replica) {
  replica.data = 1;
  Sizes sizes(program, {0, replica});
  LOCKSTEP_RETURN_IF_ERROR(sizes.Bind(symbols, {}));
  std::optional<int64_t> rows = batch_size;
  for (const plan::Input* input : *program.inputs()) {
    if (input->batch_axis() < 0) continue;
    const int64_t own = sizes[input->shape()->Get(input->batch_axis())->size()];
    if (rows.value_or(own) != own) {
      return Invalid("input ", Quoted(TextOf(input->name())), " has shape ",
                     FormatExtents(*input->shape()), ", so ", CountOf(own, "row"), " and not ",
                     *rows);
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

absl::StatusOr<DeviceAssignment> ChooseLayout(const plan::Program& program,
                                              const ForecastOptions& options) {
  LOCKSTEP_ASSIGN_OR_RETURN(const MeshShape replica, ChooseMesh(program, options.mesh));
  const plan::Backend backend = program.target()->backend();
  std::string devices = options.devices;
  for (int64_t rank = 0; rank < std::min(options.ranks.value_or(0), kMostRanks); ++rank) {
    absl::StrAppend(&devices, rank > 0 ? "," : "",
                    backend == plan::Backend::Cpu ? "cpu:" : "cuda:", rank);
  }
  return DeviceAssignment::Parse(devices, options.split, backend, replica);
}

absl::Status PredictRanks(const plan::Program& program, Forecast& forecast) {
  const DeviceAssignment& assignment = forecast.assignment;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto device, assignment.OpenModel(0));
  std::map<uint64_t, int> first_with_trace;
  std::vector<MemoryMoment> timeline;
  int fullest = 0;
  forecast.ranks.resize(assignment.ranks());
  for (int rank = 0; rank < assignment.ranks(); ++rank) {
    MemoryForecast& memory = forecast.ranks[rank];
    LOCKSTEP_ASSIGN_OR_RETURN(
        const AllocationTrace trace,
        TraceAllocations(program, {forecast.symbols, forecast.rows[rank], assignment.PlaceOf(rank)},
                         *device));
    const int alike = first_with_trace.emplace(trace.Fingerprint(), rank).first->second;
    if (alike != rank) {
      memory = forecast.ranks[alike];
      continue;
    }
    LOCKSTEP_ASSIGN_OR_RETURN(memory, ReplayAllocations(program, trace, device->alignment()));
    std::vector<MemoryMoment> own = std::move(memory.timeline);
    if (rank > 0 && memory.stats.peak_in_use <= forecast.ranks[fullest].stats.peak_in_use) continue;
    fullest = rank;
    timeline = std::move(own);
  }
  forecast.ranks[fullest].timeline = std::move(timeline);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Forecast> ForecastMemory(const plan::Program& program,
                                        const ForecastOptions& options) {
  LOCKSTEP_ASSIGN_OR_RETURN(DeviceAssignment assignment, ChooseLayout(program, options));
  LOCKSTEP_ASSIGN_OR_RETURN(const Given given, ReadSizes(program, options));
  const std::vector<bool> settled = FindSettled(program);
  Forecast forecast{std::move(assignment)};
  for (uint32_t i = 0; i < given.size(); ++i) {
    if (!given[i] && !settled[i]) forecast.missing.push_back(i);
  }
  if (!forecast.missing.empty()) return forecast;

  std::vector<std::string> values;
  for (uint32_t i = 0; i < given.size(); ++i) {
    forecast.symbols.push_back(given[i].value_or(kAtBound));
    if (given[i])
      values.push_back(
          absl::StrCat(Printable(TextOf(program.symbols()->Get(i)->name())), " = ", *given[i]));
  }
  forecast.given = absl::StrJoin(values, ", ");
  LOCKSTEP_ASSIGN_OR_RETURN(
      const int64_t rows,
      CheckedRows(program, forecast.symbols, options.batch_size, forecast.assignment.mesh()));
  forecast.rows = forecast.assignment.Split(rows);
  LOCKSTEP_RETURN_IF_ERROR(PredictRanks(program, forecast));
  return forecast;
}

std::string AskForSizes(const plan::Program& program, const Forecast& forecast) {
  Table table({"flag", "meaning"});
  for (const uint32_t index : forecast.missing) {
    const plan::Symbol& symbol = *program.symbols()->Get(index);
    table.Add({absl::StrCat("--size ", TextOf(symbol.name()), "=N"),
               MeaningOf(program, symbol) +
                   (CountsRows(program, symbol) ? "; the same as --batch-size N" : "")});
  }
  return table.Format();
}

absl::Status SetAsForecast(const plan::ReadSize& read, const Forecast& forecast, Sizes& sizes) {
  const int64_t given = forecast.symbols[read.symbol()];
  return sizes.SetDataSymbol(read.symbol(), given == kAtBound ? sizes[read.bound()] : given);
}

absl::StatusOr<Sizes> FirstSizes(const plan::Program& program, const Forecast& forecast) {
  Sizes sizes(program, forecast.assignment.PlaceOf(0));
  LOCKSTEP_RETURN_IF_ERROR(sizes.Bind(forecast.symbols, forecast.rows[0]));
  for (const plan::Command* command : *program.commands()) {
    if (const plan::Repeat* repeat = command->action_as_Repeat())
      LOCKSTEP_RETURN_IF_ERROR(sizes.EnterRepeat(*repeat, 0).status());
    if (const plan::ReadSize* read = command->action_as_ReadSize())
      LOCKSTEP_RETURN_IF_ERROR(SetAsForecast(*read, forecast, sizes));
  }
  return sizes;
}

}  // namespace lockstep::runtime
