#include "runtime/report/inspect.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/executor/sizes.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/stages.h"
#include "runtime/report/inspect_commands.h"
#include "runtime/report/placements.h"
#include "runtime/report/stage_report.h"
#include "runtime/report/table.h"

namespace lockstep::runtime {
namespace {

std::string DescribeTarget(const plan::Program& program) {
  const plan::Target& target = *program.target();
  std::string text = absl::StrCat(program.training() ? "Training" : "Evaluation", " plan for ",
                                  target.backend() == plan::Backend::Cpu ? "cpu" : "cuda", " (",
                                  Printable(TextOf(target.name())), "), compiled by Lockstep ",
                                  Printable(TextOf(program.producer())), "\n");
  if (const auto features = TextsOf(target.features()); !features.empty()) {
    absl::StrAppend(&text, "  needs ", Printable(absl::StrJoin(features, " ")), "\n");
  }
  text += "\nRecipe\n";
  for (const std::string_view line :
       absl::StrSplit(TextOf(program.recipe()), '\n', absl::SkipWhitespace())) {
    absl::StrAppend(&text, "  ", Printable(line), "\n");
  }
  return text;
}

// Inputs or outputs.
template <typename List>
std::string DescribeTensors(const plan::Program& program, std::string_view title,
                            const List& tensors) {
  Table table({"name", "type", "shape", "batch axis", "ragged axes"});
  for (const auto* tensor : tensors) {
    std::vector<uint32_t> ragged;
    for (uint32_t axis = 0; axis < tensor->shape()->size(); ++axis) {
      if (IsRagged(program, tensor->shape()->Get(axis)->size())) ragged.push_back(axis);
    }
    table.Add({tensor->name()->str(), std::string(DTypeName(tensor->dtype())),
               FormatExtents(*tensor->shape()),
               tensor->batch_axis() < 0 ? "none" : absl::StrCat(tensor->batch_axis()),
               absl::StrJoin(ragged, ", ")});
  }
  return absl::StrCat("\n", title, "\n", table.Format());
}

std::string DescribeSymbols(const plan::Program& program) {
  Table table({"name", "meaning"});
  for (const plan::Symbol* symbol : *program.symbols()) {
    table.Add({symbol->name()->str(), MeaningOf(program, *symbol)});
  }
  return "\nSizes\n" + table.Format();
}

std::string DescribeConditions(const plan::Program& program) {
  Table table({"condition", "reason", "source", "checked"});
  const auto add = [&](const plan::Condition& condition, std::string when) {
    table.Add({condition.text()->str(), std::string(TextOf(condition.reason())),
               ShortLine(condition.source()), std::move(when)});
  };
  for (const plan::Condition* condition : *program.conditions()) add(*condition, "");
  for (const plan::Command* command : *program.commands()) {
    if (const auto* require = command->action_as_Require()) {
      add(*require->condition(), "during the step");
    }
  }
  return "\nConditions\n" + table.Format();
}

std::string DescribeWeights(const plan::Program& program, plan::StateKind kind,
                            std::string_view title) {
  Table table({"name", "type", "shape", ">elements", "tensor", "pipeline", "notes"});
  const auto along = [&](const plan::State& state, plan::MeshAxis axis) {
    return HasAxis(program, axis) ? PlacementOf(state, axis) : "";
  };
  int64_t tensors = 0;
  int64_t elements = 0;
  int64_t frozen = 0;
  int64_t bytes = 0;
  for (const plan::State* state : *program.states()) {
    if (state->kind() != kind) continue;
    const std::vector<std::string> names = TextsOf(state->names());
    const int64_t count = BytesOf(*state) / ByteWidth(state->dtype());
    std::vector<std::string> notes;
    if (program.training() && kind == plan::StateKind::Parameter && !state->trainable()) {
      notes.emplace_back("frozen");
      frozen += count;
    }
    if (state->sharded()) notes.emplace_back("sharded");
    if (names.size() > 1) {
      notes.push_back("tied to " + absl::StrJoin(names.begin() + 1, names.end(), ", "));
    }
    table.Add({names[0], std::string(DTypeName(state->dtype())),
               FormatShape(SpanOf(state->shape())), FormatCount(count),
               along(*state, plan::MeshAxis::Tensor), along(*state, plan::MeshAxis::Pipeline),
               absl::StrJoin(notes, "; ")});
    ++tensors;
    elements += count;
    bytes += BytesOf(*state);
  }
  if (tensors == 0) return absl::StrCat("\n", title, "\n", table.Format());
  return absl::StrCat("\n", title, ": ", CountOf(tensors, "tensor"), ", ",
                      CountOf(elements, "element"),
                      frozen > 0 ? absl::StrCat(" (", FormatCount(frozen), " frozen)") : "", ", ",
                      FormatBytes(bytes), "\n", table.Format());
}

std::string DescribeOtherStates(const plan::Program& program) {
  struct Total {
    int64_t tensors = 0;
    int64_t bytes = 0;
  };
  std::map<std::string, Total> totals;
  for (const plan::State* state : *program.states()) {
    if (IsWeight(*state)) continue;
    Total& total = totals[state->kind() == plan::StateKind::Constant    ? "constants"
                          : state->kind() == plan::StateKind::Optimizer ? "optimiser"
                                                                        : "settings and counters"];
    ++total.tensors;
    total.bytes += BytesOf(*state);
  }
  Table table({"kind", ">tensors", ">size"});
  for (const auto& [kind, total] : totals) {
    table.Add({kind, FormatCount(total.tensors), FormatBytes(total.bytes)});
  }
  return "\nOther state\n" + table.Format();
}

std::string DescribeMemory(const plan::Program& program, const Forecast& forecast) {
  if (!forecast.missing.empty())
    return "\nPeak memory depends on these sizes; give them to see it\n" +
           AskForSizes(program, forecast);
  const DeviceAssignment& assignment = forecast.assignment;
  Table totals({"device", "place", ">threads", ">rows", ">peak", ">in bytes", ">reserved",
                ">reserved bytes"});
  Table kinds({"device", ">weights", ">gradients", ">optimiser", ">activations", ">workspace"});
  for (int rank = 0; rank < assignment.ranks(); ++rank) {
    const MemoryStats& memory = forecast.ranks[rank].stats;
    totals.Add(
        {assignment.DeviceName(rank),
         HasMesh(program) ? DescribePlace(assignment.PlaceOf(rank)) : "",
         assignment.backend() == plan::Backend::Cpu ? absl::StrCat(assignment.ThreadsARank()) : "",
         FormatCount(forecast.rows[rank].count), FormatBytes(memory.peak_in_use),
         FormatCount(memory.peak_in_use), FormatBytes(memory.peak_reserved),
         FormatCount(memory.peak_reserved)});
    std::vector<std::string> row = {assignment.DeviceName(rank)};
    for (const int64_t bytes : forecast.ranks[rank].by_kind) row.push_back(FormatCount(bytes));
    kinds.Add(std::move(row));
  }
  return absl::StrCat(
      "\nPeak memory", forecast.given.empty() ? "" : " with ", forecast.given, "\n",
      totals.Format(),
      std::ranges::any_of(forecast.ranks, &MemoryForecast::bounded)
          ? "  These are upper bounds: the sizes, trips and branches that the data decides are "
            "taken at their largest.\n"
          : "",
      "\nBytes at that peak, by kind\n", kinds.Format());
}

}  // namespace

std::string Inspect(const plan::Program& program, const Forecast& forecast,
                    const std::optional<Sizes>& sizes, const Roofline& roofline) {
  const MeshShape& mesh = forecast.assignment.mesh();
  return absl::StrCat(
      DescribeTarget(program), DescribeMesh(program, mesh),
      DescribeTensors(program, "Inputs", *program.inputs()), DescribeSymbols(program),
      DescribeConditions(program), DescribeTensors(program, "Outputs", *program.outputs()),
      DescribeWeights(program, plan::StateKind::Parameter, "Parameters"),
      DescribeWeights(program, plan::StateKind::Buffer, "Buffers"), DescribeOtherStates(program),
      DescribeKernels(program), DescribeLibraryCalls(program, sizes),
      DescribeCollectives(program, mesh, sizes, roofline.traffic),
      HasMesh(program) ? DescribeTraffic(program, mesh, roofline.traffic) : "",
      DescribeStages(program, roofline), DescribeNotes(program),
      DescribeRoofline(program, roofline, sizes), DescribeMemory(program, forecast));
}

}  // namespace lockstep::runtime
