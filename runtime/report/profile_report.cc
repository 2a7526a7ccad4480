#include "runtime/report/profile_report.h"
#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>
#include <set>
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/io/files.h"
#include "runtime/report/table.h"

namespace lockstep::runtime {
namespace {

using Cells = std::vector<std::string>;

std::string KindOf(const plan::Command& command) {
  if (const plan::Convolution* convolution = command.action_as_Convolution()) {
    constexpr std::array kNames = {"convolution", "convolution's input gradient",
                                   "convolution's filter gradient"};
    return kNames[static_cast<size_t>(convolution->kind())];
  }
  if (const plan::Attention* attention = command.action_as_Attention()) {
    return SpanOf(attention->gradients()).empty() ? "attention" : "attention's gradient";
  }
  if (const plan::Routine* routine = command.action_as_Routine())
    return routine->kind() <= plan::RoutineKind::InverseRealFft ? "FFT" : "linear algebra";
  if (command.action_as_Launch()) return "generated kernel";
  if (command.action_as_MatMul()) return "matmul";
  if (command.action_as_Send() || command.action_as_Receive()) return "between stages";
  return IsCollective(command) ? "collective" : "other";
}

std::string NameOf(const plan::Program& program, const plan::Command& command) {
  if (const plan::Launch* launch = command.action_as_Launch()) {
    const plan::Kernel& kernel = *program.kernels()->Get(launch->kernel());
    return absl::StrCat(TextOf(kernel.name()), ": ", TextOf(kernel.summary()));
  }
  const std::string kind = KindOf(command);
  const bool vague = kind == "other" || kind == "collective" || kind == "between stages";
  return vague ? plan::EnumNameAction(command.action_type()) : kind;
}

std::string Rate(double amount, double seconds) {
  return amount > 0 && seconds > 0 ? absl::StrFormat("%.1f", amount / seconds / 1e9) : "";
}

// Commands with the same `cells` share a row. The slowest come first.
template <typename Describe>
std::string Grouped(const plan::Program& program, const Profile& profile, const Cells& headings,
                    const Describe& cells) {
  std::map<Cells, Profile::Cost> groups;
  double seconds = 0;
  for (uint32_t i = 0; i < profile.totals.size(); ++i) {
    if (profile.totals[i].calls > 0)
      groups[cells(*program.commands()->Get(i))] += profile.totals[i];
    seconds += profile.totals[i].seconds;
  }
  std::vector<std::pair<Cells, Profile::Cost>> rows(groups.begin(), groups.end());
  std::ranges::stable_sort(rows, std::greater(),
                           [](const auto& row) { return row.second.seconds; });
  Cells all = {">ms", ">share", ">calls", ">GFLOP/s", ">GB/s"};
  all.insert(all.end(), headings.begin(), headings.end());
  Table table(all);
  const auto steps = static_cast<double>(profile.steps_counted());
  for (const auto& [own, cost] : rows) {
    Cells row = {absl::StrFormat("%.3f", 1e3 * cost.seconds / steps),
                 absl::StrFormat("%.1f%%", 100 * cost.seconds / seconds),
                 absl::StrFormat("%g", static_cast<double>(cost.calls) / steps),
                 Rate(cost.operations, cost.seconds), Rate(cost.bytes, cost.seconds)};
    row.insert(row.end(), own.begin(), own.end());
    table.Add(std::move(row));
  }
  return table.Format();
}

// Their numbers in the job.
std::vector<int> FirstRanksOfStages(const MeshShape& mesh) {
  std::vector<int> ranks(mesh.pipeline);
  for (int stage = 0; stage < mesh.pipeline; ++stage)
    ranks[stage] = stage * mesh.Stride(plan::MeshAxis::Pipeline);
  return ranks;
}

bool RepresentsStage(const MeshPlace& place) {
  return std::ranges::count(FirstRanksOfStages(place.mesh), place.rank) > 0;
}

std::string TitleOf(const DeviceAssignment& assignment, int rank) {
  const auto [stage, stages] = assignment.PlaceOf(rank).Along(plan::MeshAxis::Pipeline);
  return assignment.DeviceName(rank) + (stages > 1 ? absl::StrCat(" in stage ", stage) : "");
}

std::string TablesOf(const Session& session, int rank) {
  const plan::Program& program = session.program();
  const Profile& profile = session.profile(rank);
  return absl::StrCat(
      "A step on ", TitleOf(session.assignment(), rank), ", the mean of ", profile.steps_counted(),
      "\n\nBy kind\n",
      Grouped(program, profile, {"kind"},
              [](const plan::Command& command) { return Cells{KindOf(command)}; }),
      "\nBy module\n",
      Grouped(program, profile, {"module"},
              [](const plan::Command& command) { return Cells{ModuleOf(command.source())}; }),
      "\nBy kernel\n",
      Grouped(program, profile, {"line", "module", "kernel"}, [&](const plan::Command& command) {
        return Cells{std::filesystem::path(FormatLine(command.source())).filename(),
                     ModuleOf(command.source()), NameOf(program, command)};
      }));
}

}  // namespace

std::string ProfileTables(const Session& session) {
  std::string text;
  for (int rank = 0; rank < session.assignment().ranks(); ++rank) {
    const MeshPlace place = session.assignment().PlaceOf(rank);
    if (RepresentsStage(place))
      absl::StrAppend(&text, place.rank > 0 ? "\n" : "", TablesOf(session, rank));
  }
  return text;
}

std::string ProfileEvents(const Session& session) {
  const plan::Program& program = session.program();
  const DeviceAssignment& assignment = session.assignment();
  OrderedJson events = OrderedJson::array();
  for (int rank = 0; rank < assignment.ranks(); ++rank) {
    const MeshPlace place = assignment.PlaceOf(rank);
    if (place.rank != rank && !RepresentsStage(place)) continue;
    events.push_back({{"ph", "M"},
                      {"pid", 0},
                      {"tid", place.rank},
                      {"name", "thread_name"},
                      {"args", {{"name", TitleOf(assignment, rank)}}}});
    for (const std::vector<Profile::Event>& step : session.profile(rank).recent) {
      for (const auto& [index, start, cost] : step) {
        const plan::Command& command = *program.commands()->Get(index);
        events.push_back(
            {{"ph", "X"},
             {"pid", 0},
             {"tid", place.rank},
             {"ts", std::chrono::duration<double, std::micro>(start.time_since_epoch()).count()},
             {"dur", 1e6 * cost.seconds},
             {"name", NameOf(program, command)},
             {"cat", KindOf(command)},
             {"args",
              {{"command", index},
               {"module", ModuleOf(command.source())},
               {"line", FormatLine(command.source())},
               {"operations", std::llround(cost.operations)},
               {"bytes", std::llround(cost.bytes)}}}});
      }
    }
  }
  return JsonText(events);
}

std::string ProfileTrace(const Session& session, std::span<const std::string> events) {
  OrderedJson all = OrderedJson::array();
  for (const std::string& text : events) {
    if (text.empty()) continue;
    for (OrderedJson& event : OrderedJson::parse(text)) all.push_back(std::move(event));
  }
  const OrderedJson other = {{"steps", session.profile(0).recent.size()},
                             {"stages", FirstRanksOfStages(session.assignment().mesh())}};
  return JsonText({{"otherData", other}, {"traceEvents", std::move(all)}}) + "\n";
}

absl::StatusOr<std::vector<ProfileRow>> ReadTrace(const plan::Program& program,
                                                  const std::filesystem::path& path) {
  LOCKSTEP_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  std::map<uint32_t, ProfileRow> rows;
  try {
    const auto trace = nlohmann::json::parse(AsText(file.bytes()));
    const double steps = std::max(1.0, trace.at("otherData").at("steps").get<double>());
    const auto threads = trace.at("otherData").value("stages", std::set<nlohmann::json>{0});
    for (const nlohmann::json& event : trace.at("traceEvents")) {
      if (event.at("ph") != "X" || !threads.contains(event.at("tid"))) continue;
      const nlohmann::json& details = event.at("args");
      const auto index = details.at("command").get_ref<const uint64_t&>();
      const plan::Command* command =
          index < program.commands()->size() ? program.commands()->Get(index) : nullptr;
      if (command == nullptr || event.at("name") != NameOf(program, *command))
        return Invalid(path.string(), " is the profile of another plan");
      ProfileRow& row =
          rows.try_emplace(index, ProfileRow{command, NameOf(program, *command)}).first->second;
      row.seconds += event.at("dur").get<double>() / 1e6 / steps;
      row.operations += details.at("operations").get<double>() / steps;
      row.bytes += details.at("bytes").get<double>() / steps;
    }
  } catch (const nlohmann::json::exception& error) {
    return Invalid(path.string(),
                   " is not a trace.json of `lockstep run --profile`: ", error.what());
  }
  const auto values = std::views::values(rows);
  return std::vector(values.begin(), values.end());
}

}  // namespace lockstep::runtime
