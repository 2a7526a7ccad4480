#include "runtime/report/stage_report.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/base/text.h"
#include "runtime/executor/pipeline.h"
#include "runtime/plan/stages.h"
#include "runtime/report/table.h"

namespace lockstep::runtime {
namespace {

// A loop with more trips is played as this many longer ones.
constexpr int64_t kMostTrips = 4096;

// Weights tell a stage's modules better than commands do, since any stage may repeat cheap work
// such as a mask, which then bears the name of the first module that needed it.
std::vector<std::string> ModulesIn(const plan::Program& program, int stage) {
  std::set<std::string> running;
  const CommandRange range = CommandsOfStage(program, stage);
  for (uint32_t at = range.first; at < range.end; ++at)
    running.insert(ModuleOf(program.commands()->Get(at)->source()));
  std::vector<std::string> modules;
  for (const plan::State* state : *program.states()) {
    if (!IsWeight(*state)) continue;
    for (const std::string& name : TextsOf(state->names())) {
      const std::string module = name.substr(0, name.rfind('.'));
      if (state->stage() < 0 ? running.contains(module) : state->stage() == stage)
        modules.push_back(module);
    }
  }
  return modules;
}

// "a", "a.b" and "a.b.c" for the last of those.
std::vector<std::string> Lineage(const std::string& module) {
  std::vector<std::string> lineage;
  for (size_t dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1))
    lineage.push_back(module.substr(0, dot));
  lineage.push_back(module);
  return lineage;
}

// Such as {"layers.", 7}. A module whose name is no number is all of the first part.
std::pair<std::string, std::optional<int32_t>> SplitNumber(const std::string& module) {
  const size_t start = module.rfind('.') + 1;
  int32_t number = 0;
  if (!absl::SimpleAtoi(module.substr(start), &number)) return {module, std::nullopt};
  return {module.substr(0, start), number};
}

std::vector<std::string> JoinNumbered(std::vector<std::string> modules) {
  std::ranges::sort(modules, {}, SplitNumber);
  std::vector<std::string> joined;
  for (size_t first = 0, end = 1; first < modules.size(); first = end++) {
    const auto [parent, numbered] = SplitNumber(modules[first]);
    const int64_t number = numbered.value_or(0);
    int64_t last = number;
    for (; numbered && end < modules.size() && modules[end] == absl::StrCat(parent, last + 1);
         ++end)
      ++last;
    joined.push_back(last > number ? absl::StrCat(modules[first], "-", last) : modules[first]);
  }
  return joined;
}

void NameModules(const plan::Program& program, std::vector<StageReport::Stage>& stages) {
  std::vector<std::vector<std::string>> used;
  std::map<std::string, std::set<int>> holders;  // of each module, or of any inside it
  std::set<std::string> parents;
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const std::string& module : used.emplace_back(ModulesIn(program, stage))) {
      for (const std::string& outer : Lineage(module)) {
        holders[outer].insert(stage);
        if (outer != module) parents.insert(outer);
      }
    }
  }
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    std::vector<std::string> named;
    for (const std::string& module : used[stage]) {
      const std::vector<std::string> lineage = Lineage(module);
      const auto own = std::ranges::find_if(lineage, [&](const std::string& outer) {
        return holders[outer].size() == 1 || !parents.contains(outer);
      });
      if (own != lineage.end() && std::ranges::count(named, *own) == 0) named.push_back(*own);
    }
    stages[stage].modules = JoinNumbered(std::move(named));
  }
}

// Some work, and then a Send, a Receive, a Commit or nothing.
struct Move {
  double seconds = 0;
  const plan::Command* then = nullptr;
};

// For one of that many `trips` through the commands.
std::vector<Move> MovesIn(const plan::Program& program, const Roofline& roofline,
                          CommandRange range, int64_t trips) {
  std::vector<Move> moves(1);
  for (uint32_t at = range.first; at < range.end; ++at) {
    const plan::Command& command = *program.commands()->Get(at);
    if (const std::optional<PipelineLoop> loop = PipelineLoopAt(program, at)) {
      const int64_t played = std::min(roofline.commands[at].calls, kMostTrips);
      const uint32_t turn = loop->turn.value_or(loop->end);
      const std::array halves = {MovesIn(program, roofline, {at + 1, turn}, played),
                                 MovesIn(program, roofline, {turn, loop->end}, played)};
      TripOrder order(played, command.action_as_Repeat()->ahead());
      while (const std::optional<TripOrder::Half> half = order.Next())
        std::ranges::copy(halves[half->second ? 1 : 0], std::back_inserter(moves));
      at = loop->end;
      continue;
    }
    if (trips > 0)
      moves.back().seconds += roofline.commands[at].seconds / static_cast<double>(trips);
    if (command.action_as_Send() || command.action_as_Receive() || command.action_as_Commit()) {
      moves.back().then = &command;
      moves.emplace_back();
    }
  }
  return moves;
}

// The stages meet at their Commits, so a step is the longest way there and the longest from there.
double PlayStep(const plan::Program& program, const Roofline& roofline, int stages) {
  struct Player {
    std::vector<Move> moves;
    size_t next = 0;
    double now = 0;
  };
  std::vector<Player> players(stages);
  for (int stage = 0; stage < stages; ++stage)
    players[stage].moves = MovesIn(program, roofline, CommandsOfStage(program, stage), 1);
  std::map<Lane, std::deque<double>> sent;  // when each message that is under way left
  double commit = 0;
  const auto advance = [&](int stage, Player& player) {
    if (player.next == player.moves.size()) return false;
    const auto [seconds, then] = player.moves[player.next];
    double now = player.now + seconds;
    if (const plan::Receive* receive = then ? then->action_as_Receive() : nullptr) {
      auto& lane = sent[{static_cast<int>(receive->stage()), stage, receive->early()}];
      if (lane.empty()) return false;
      now = std::max(now, lane.front());
      lane.pop_front();
    } else if (const plan::Send* send = then ? then->action_as_Send() : nullptr) {
      sent[{stage, static_cast<int>(send->stage()), send->early()}].push_back(now);
    } else if (then != nullptr) {
      commit = std::max(commit, std::exchange(now, 0));
    }
    player.now = now;
    ++player.next;
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < stages; ++stage) {
      while (advance(stage, players[stage])) moved = true;
    }
  }
  return commit + std::ranges::max_element(players, {}, &Player::now)->now;
}

std::string Percent(double share) { return absl::StrFormat("%.1f%%", 100 * share); }

}  // namespace

double StageReport::Idle(const Stage& stage) const {
  return seconds > 0 ? std::max(0.0, 1 - stage.seconds / seconds) : 0;
}

double StageReport::Idle() const {
  double mean = 0;
  for (const Stage& stage : stages) mean += Idle(stage) / static_cast<double>(stages.size());
  return mean;
}

double StageReport::Work(const Stage& stage) const {
  double total = 0;
  for (const Stage& other : stages) total += other.seconds;
  return total > 0 ? stage.seconds / total : 0;
}

StageReport ReportStages(const plan::Program& program, const Roofline& roofline) {
  StageReport report;
  if (!HasAxis(program, plan::MeshAxis::Pipeline)) return report;
  const int stages = CompiledMesh(program).pipeline;
  report.stages.resize(stages);
  NameModules(program, report.stages);
  for (int index = 0; index < stages; ++index) {
    StageReport::Stage& stage = report.stages[index];
    for (const plan::State* state : *program.states()) {
      if (IsWeight(*state) && (state->stage() < 0 || state->stage() == index))
        stage.weight_bytes += BytesOf(*state);
    }
    const CommandRange range = CommandsOfStage(program, index);
    for (uint32_t at = range.first; at < range.end && !roofline.commands.empty(); ++at) {
      stage.operations += roofline.commands[at].operations;
      stage.seconds += roofline.commands[at].seconds;
    }
  }
  if (!roofline.commands.empty()) report.seconds = PlayStep(program, roofline, stages);
  return report;
}

std::string DescribeStages(const plan::Program& program, const Roofline& roofline) {
  const StageReport report = ReportStages(program, roofline);
  if (report.stages.empty()) return "";
  const auto if_sized = [&](const std::string& text) { return report.seconds > 0 ? text : ""; };
  Table table({">stage", ">weights", ">GFLOP", ">estimated ms", ">work", ">idle", "modules"});
  for (int index = 0; const StageReport::Stage& stage : report.stages) {
    table.Add({absl::StrCat(index++), FormatBytes(stage.weight_bytes),
               if_sized(absl::StrFormat("%.3f", stage.operations / 1e9)),
               roofline.gpu ? absl::StrFormat("%.3f", 1e3 * stage.seconds) : "",
               if_sized(Percent(report.Work(stage))), if_sized(Percent(report.Idle(stage))),
               absl::StrJoin(stage.modules, ", ")});
  }
  return absl::StrCat(
      "\nStages: ", report.stages.size(),
      if_sized(absl::StrCat(", idle for an estimated ", Percent(report.Idle()), " of a step")),
      roofline.gpu ? absl::StrFormat(" of %.3f ms", 1e3 * report.seconds) : "", "\n",
      table.Format());
}

}  // namespace lockstep::runtime
