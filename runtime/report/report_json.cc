#include "absl/strings/ascii.h"
#include "nlohmann/json.hpp"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/stages.h"
#include "runtime/report/inspect_commands.h"
#include "runtime/report/placements.h"
#include "runtime/report/report.h"
#include "runtime/report/stage_report.h"

namespace lockstep::runtime {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormat = 1;
constexpr std::array kMemoryKinds = {"weights", "gradients", "optimizer", "activations",
                                     "workspace"};

template <typename List, typename Describe>
Json Each(const List& list, const Describe& describe) {
  Json all = Json::array();
  for (const auto& item : list) all.push_back(describe(item));
  return all;
}

template <typename Describe>
Json ByAxis(const Describe& describe) {
  Json all;
  for (const plan::MeshAxis axis : plan::EnumValuesMeshAxis()) all[NameOf(axis)] = describe(axis);
  return all;
}

Json At(const plan::Source* source, Json fields) {
  fields["module"] = ModuleOf(source);
  fields["source"] = FormatLine(source);
  return fields;
}

// Inputs or outputs.
template <typename List>
Json Tensors(const List& tensors) {
  return Each(tensors, [](const auto* tensor) -> Json {
    return {{"name", TextOf(tensor->name())},
            {"dtype", DTypeName(tensor->dtype())},
            {"shape", Each(*tensor->shape(),
                           [](const plan::Extent* extent) { return TextOf(extent->text()); })},
            {"batch_axis", tensor->batch_axis() < 0 ? Json() : Json(tensor->batch_axis())}};
  });
}

Json Conditions(const plan::Program& program) {
  const auto describe = [](const plan::Condition* condition) {
    return At(condition->source(),
              {{"condition", TextOf(condition->text())}, {"reason", TextOf(condition->reason())}});
  };
  Json all = Each(*program.conditions(), describe);
  for (const plan::Command* command : *program.commands()) {
    if (const auto* require = command->action_as_Require())
      all.push_back(describe(require->condition()));
  }
  return all;
}

Json States(const plan::Program& program) {
  return Each(*program.states(), [](const plan::State* state) -> Json {
    return {{"names", TextsOf(state->names())},
            {"kind", absl::AsciiStrToLower(plan::EnumNameStateKind(state->kind()))},
            {"dtype", DTypeName(state->dtype())},
            {"shape", Each(*state->shape(), std::identity())},
            {"bytes", BytesOf(*state)},
            {"trainable", state->trainable()},
            {"sharded", state->sharded()},
            {"placement", ByAxis([&](plan::MeshAxis axis) { return PlacementOf(*state, axis); })}};
  });
}

Json Calls(const plan::Program& program, const Roofline& roofline,
           const std::optional<Sizes>& sizes) {
  Json all = Json::array();
  for (uint32_t at = 0; at < program.commands()->size(); ++at) {
    const plan::Command& command = *program.commands()->Get(at);
    const auto [name, detail] = DescribeWork(program, command, sizes);
    if (name.empty()) continue;
    Json call = {{"name", name}, {"detail", detail}};
    if (!roofline.commands.empty()) {
      const CommandCost& cost = roofline.commands[at];
      call.update({{"times", cost.calls}, {"operations", cost.operations}, {"bytes", cost.bytes}});
      if (roofline.gpu != nullptr) call["estimated_seconds"] = cost.seconds;
    }
    all.push_back(At(command.source(), call));
  }
  return all;
}

Json Estimate(const Roofline& roofline) {
  if (roofline.gpu == nullptr) return {};
  return {{"gpu", roofline.gpu->name},
          {"estimated_seconds", roofline.seconds},
          {"estimated_seconds_outside_libraries", roofline.outside_seconds}};
}

Json WithTraffic(Json fields, const StepTraffic& traffic) {
  fields.update({{"times", traffic.times},
                 {"step_bytes", WholeNumber(traffic.bytes)},
                 {"sent_bytes", WholeNumber(traffic.sent)}});
  return fields;
}

Json CollectiveRows(const ReportSources& s) {
  return Each(CollectivesOf(s.program, s.forecast.assignment.mesh()),
              [&](const CollectiveCommand& collective) {
                const Json row = {
                    {"kind", collective.kind},
                    {"axis", NameOf(collective.axis)},
                    {"tensors", collective.tensors.size()},
                    {"size", SpellBytes(s.program, collective, s.sizes)},
                    {"bytes", s.sizes ? Json(WholeNumber(collective.Bytes(*s.sizes))) : Json()}};
                const std::vector<StepTraffic>& traffic = s.roofline.traffic;
                return At(s.program.commands()->Get(collective.command)->source(),
                          traffic.empty() ? row : WithTraffic(row, traffic[collective.command]));
              });
}

Json AxisTotals(const ReportSources& s) {
  const auto axes = TrafficByAxis(s.program, s.forecast.assignment.mesh(), s.roofline.traffic);
  return Each(axes, [](const AxisTraffic& along) {
    Json total = WithTraffic({{"axis", NameOf(along.axis)}}, along.total);
    total["causes"] = Each(along.causes, [](const AxisTraffic::Cause& cause) {
      return At(cause.source, WithTraffic({{"kind", cause.kind}}, cause.traffic));
    });
    return total;
  });
}

Json Pipeline(const plan::Program& program, const Roofline& roofline) {
  const StageReport report = ReportStages(program, roofline);
  if (report.stages.empty()) return {};
  const auto describe = [&](const StageReport::Stage& stage) {
    Json row = {{"modules", stage.modules}, {"weight_bytes", stage.weight_bytes}};
    if (report.seconds > 0) {
      row.update({{"operations", stage.operations},
                  {"work_share", report.Work(stage)},
                  {"idle_share", report.Idle(stage)}});
    }
    if (roofline.gpu != nullptr) row["estimated_seconds"] = stage.seconds;
    return row;
  };
  Json pipeline = {{"stages", Each(report.stages, describe)}};
  if (report.seconds > 0) pipeline["idle_share"] = report.Idle();
  if (roofline.gpu != nullptr) pipeline["estimated_seconds"] = report.seconds;
  return pipeline;
}

Json Notes(const plan::Program& program) {
  if (program.notes() == nullptr) return Json::array();
  return Each(*program.notes(), [](const plan::Note* note) {
    return At(note->source(), {{"text", TextOf(note->text())}});
  });
}

Json Memory(const plan::Program& program, const Forecast& forecast) {
  Json devices = Json::array();
  for (int rank = 0; const MemoryForecast& memory : forecast.ranks) {
    const MeshPlace place = forecast.assignment.PlaceOf(rank);
    devices.push_back(
        {{"device", forecast.assignment.DeviceName(rank)},
         {"place", ByAxis([&](plan::MeshAxis axis) { return place.Along(axis).rank; })},
         {"rows", forecast.rows[rank].count},
         {"peak", memory.stats.peak_in_use},
         {"reserved", memory.stats.peak_reserved},
         {"upper_bound", memory.bounded},
         {"by_kind", memory.by_kind}});
    ++rank;
  }
  // That of the device with the highest peak.
  const auto fullest = std::ranges::max_element(
      forecast.ranks, {}, [](const auto& memory) { return memory.stats.peak_in_use; });
  const auto moment = [&](const MemoryMoment& at) -> Json {
    return {{"module", ModuleOf(program.commands()->Get(at.command)->source())},
            {"by_kind", at.by_kind}};
  };
  return {{"given", forecast.given},
          {"missing_sizes",
           Each(forecast.missing,
                [&](uint32_t symbol) { return TextOf(program.symbols()->Get(symbol)->name()); })},
          {"kinds", kMemoryKinds},
          {"devices", devices},
          {"timeline", forecast.ranks.empty() ? Json::array() : Each(fullest->timeline, moment)}};
}

}  // namespace

std::string ReportJson(const ReportSources& s) {
  const plan::Program& program = s.program;
  const Json report = {
      {"format", kFormat},
      {"producer", TextOf(program.producer())},
      {"training", program.training()},
      {"backend", program.target()->backend() == plan::Backend::Cpu ? "cpu" : "cuda"},
      {"target", TextOf(program.target()->name())},
      {"recipe", TextOf(program.recipe())},
      {"mesh",
       ByAxis([&](plan::MeshAxis axis) { return s.forecast.assignment.mesh().Extent(axis); })},
      {"inputs", Tensors(*program.inputs())},
      {"outputs", Tensors(*program.outputs())},
      {"sizes", Each(*program.symbols(),
                     [&](const plan::Symbol* symbol) -> Json {
                       return {{"name", TextOf(symbol->name())},
                               {"meaning", MeaningOf(program, *symbol)}};
                     })},
      {"conditions", Conditions(program)},
      {"states", States(program)},
      {"calls", Calls(program, s.roofline, s.sizes)},
      {"roofline", Estimate(s.roofline)},
      {"collectives", CollectiveRows(s)},
      {"traffic", AxisTotals(s)},
      {"pipeline", Pipeline(program, s.roofline)},
      {"notes", Notes(program)},
      {"memory", Memory(program, s.forecast)},
      {"graph", Each(s.explanation.graph,
                     [](const Explanation::Op& op) -> Json {
                       return {{"op", op.name},           {"label", op.label},
                               {"operands", op.operands}, {"types", op.types},
                               {"forward", op.forward},   {"module", op.module},
                               {"source", op.source}};
                     })},
      {"profile", Each(s.profile, [](const ProfileRow& row) {
         return At(row.command->source(), {{"name", row.name},
                                           {"seconds", row.seconds},
                                           {"operations", row.operations},
                                           {"bytes", row.bytes}});
       })}};
  return report.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

bool IsReportJson(std::string_view contents) {
  if (!contents.starts_with('{')) return false;
  const Json report = Json::parse(contents, nullptr, /*allow_exceptions=*/false);
  return std::ranges::all_of(std::array{"format", "producer", "recipe", "states", "collectives"},
                             [&](const char* key) { return report.contains(key); });
}

}  // namespace lockstep::runtime
