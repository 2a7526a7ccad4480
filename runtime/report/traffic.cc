#include "runtime/report/traffic.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "runtime/base/text.h"
#include "runtime/plan/stages.h"
#include "runtime/report/inspect_commands.h"
#include "runtime/report/table.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;

constexpr size_t kCausesShown = 8;

std::string FormatAmount(double bytes) { return FormatBytes(WholeNumber(bytes)); }

// The most rows that any rank wants and does not hold.
double ForeignRows(const plan::Halo& halo, const Sizes& sizes, int ranks) {
  const auto rows = static_cast<double>(sizes[halo.rows()]);
  const double run = std::ceil(rows / ranks);
  double most = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const double first = sizes[halo.start()] + 1.0 * rank * sizes[halo.stride()];
    const auto wanted_in = [&](double begin, double end) {
      return std::max(0.0,
                      std::min({first + sizes[halo.count()], end, rows}) - std::max(first, begin));
    };
    most = std::max(most, wanted_in(0, rows) - wanted_in(rank * run, (rank + 1) * run));
  }
  return most;
}

// Stages have devices of their own, so what they send does not add up.
void AddStage(StepTraffic& total, const StepTraffic& stage) {
  total = {total.times + stage.times, total.bytes + stage.bytes, std::max(total.sent, stage.sent)};
}

AxisTraffic SumAlong(const plan::Program& program, MeshAxis axis,
                     std::span<const StepTraffic> traffic) {
  AxisTraffic along{.axis = axis};
  std::map<std::pair<std::string, std::string>, size_t> places;  // by line and kind
  for (int stage = 0; stage < CompiledMesh(program).pipeline; ++stage) {
    StepTraffic own;
    std::map<size_t, StepTraffic> by_cause;
    const CommandRange range = CommandsOfStage(program, stage);
    for (uint32_t at = range.first; at < range.end; ++at) {
      if (traffic[at].times == 0) continue;
      const CollectiveCommand collective = *CollectiveAt(program, at);
      if (collective.axis != axis) continue;
      own += traffic[at];
      const plan::Source* source = program.commands()->Get(at)->source();
      const auto [place, fresh] =
          places.emplace(std::pair(FormatLine(source), collective.kind), places.size());
      if (fresh) along.causes.push_back({collective.kind, source});
      by_cause[place->second] += traffic[at];
    }
    AddStage(along.total, own);
    for (const auto& [place, part] : by_cause) AddStage(along.causes[place].traffic, part);
  }
  std::ranges::stable_sort(along.causes, std::greater(),
                           [](const AxisTraffic::Cause& cause) { return cause.traffic.sent; });
  return along;
}

}  // namespace

double CollectiveCommand::Bytes(const Sizes& sizes) const {
  double total = 0;
  for (const std::vector<uint32_t>& factors : tensors) {
    double bytes = 1;
    for (const uint32_t size : factors) bytes *= static_cast<double>(sizes[size]);
    total += bytes;
  }
  return total;
}

std::optional<CollectiveCommand> CollectiveAt(const plan::Program& program, uint32_t command) {
  const plan::Command& action = *program.commands()->Get(command);
  const auto all_of = [&](uint32_t buffer) {
    return std::vector{program.buffers()->Get(buffer)->bytes()};
  };
  if (const auto* c = action.action_as_AllGather())
    return CollectiveCommand{command, "allgather", c->over(), {all_of(c->to())}};
  if (const auto* c = action.action_as_ReduceScatter())
    return CollectiveCommand{command, "reduce-scatter", c->over(), {all_of(c->from())}};
  if (const auto* c = action.action_as_Halo())
    return CollectiveCommand{command, "halo", c->over(), {{c->outer(), c->rows(), c->unit()}}};
  if (const auto* c = action.action_as_AllToAll())
    return CollectiveCommand{
        command, "all-to-all", c->over(), {{c->rows(), c->columns(), c->unit()}}};
  if (const auto* c = action.action_as_Send())
    return CollectiveCommand{command, "send", MeshAxis::Pipeline, {all_of(c->buffer())}};
  const plan::AllReduce* reduce = action.action_as_AllReduce();
  if (reduce == nullptr) return std::nullopt;
  CollectiveCommand collective{command, "allreduce", reduce->over()};
  for (const plan::Reduced* part : *reduce->parts()) {
    collective.tensors.push_back(all_of(part->buffer()));
    const std::string name = absl::AsciiStrToLower(plan::EnumNameReduction(part->reduction()));
    if (collective.kind.find(name) == std::string::npos) collective.kind += " " + name;
  }
  return collective;
}

std::vector<CollectiveCommand> CollectivesOf(const plan::Program& program, const MeshShape& mesh) {
  std::vector<CollectiveCommand> collectives;
  for (uint32_t at = 0; at < program.commands()->size(); ++at) {
    std::optional<CollectiveCommand> collective = CollectiveAt(program, at);
    if (collective && (!HasMesh(program) || mesh.Extent(collective->axis) > 1))
      collectives.push_back(*std::move(collective));
  }
  return collectives;
}

std::string SpellBytes(const plan::Program& program, const CollectiveCommand& collective,
                       const std::optional<Sizes>& sizes) {
  if (sizes) return FormatAmount(collective.Bytes(*sizes));
  double fixed = 0;
  std::vector<std::string> terms;
  for (const std::vector<uint32_t>& factors : collective.tensors) {
    const plan::SizeNode& node = *program.sizes()->Get(factors[0]);
    if (factors.size() == 1 && node.op() == plan::SizeOp::Constant) {
      fixed += static_cast<double>(node.a());
    } else {
      terms.push_back(SpellProduct(program, factors) + " B");
    }
  }
  if (fixed > 0 || terms.empty()) terms.push_back(FormatAmount(fixed));
  return absl::StrJoin(terms, " + ");
}

StepTraffic& StepTraffic::operator+=(const StepTraffic& more) {
  times += more.times;
  bytes += more.bytes;
  sent += more.sent;
  return *this;
}

StepTraffic TrafficOf(const plan::Program& program, const CollectiveCommand& collective,
                      const Sizes& sizes, const MeshShape& mesh, int64_t times) {
  const plan::Command& command = *program.commands()->Get(collective.command);
  const int ranks = mesh.Extent(collective.axis);
  const double bytes = collective.Bytes(sizes);
  double sent = bytes * (ranks - 1) / ranks;
  if (command.action_as_AllReduce()) sent *= 2;
  if (command.action_as_AllToAll()) sent /= ranks;
  if (command.action_as_Send()) sent = bytes;
  if (const plan::Halo* halo = command.action_as_Halo())
    sent = ForeignRows(*halo, sizes, ranks) * sizes[halo->outer()] * sizes[halo->unit()];
  return {times, times * bytes, times * sent};
}

std::vector<AxisTraffic> TrafficByAxis(const plan::Program& program, const MeshShape& mesh,
                                       std::span<const StepTraffic> traffic) {
  std::vector<AxisTraffic> axes;
  for (const MeshAxis axis : plan::EnumValuesMeshAxis()) {
    if (mesh.Extent(axis) > 1 && !traffic.empty()) axes.push_back(SumAlong(program, axis, traffic));
  }
  return axes;
}

std::string DescribeCollectives(const plan::Program& program, const MeshShape& mesh,
                                const std::optional<Sizes>& sizes,
                                std::span<const StepTraffic> traffic) {
  const std::vector<CollectiveCommand> collectives = CollectivesOf(program, mesh);
  const auto times = [&](const CollectiveCommand& collective) {
    return traffic.empty() ? 1 : traffic[collective.command].times;
  };
  const bool repeats = std::ranges::count(collectives, 1, times) != std::ssize(collectives);
  Table table({"kind", "axis", ">tensors", ">size", ">times", "source", "module"});
  bool gathers_rows = false;
  int64_t total = 0;
  for (const CollectiveCommand& collective : collectives) {
    const plan::Command& command = *program.commands()->Get(collective.command);
    const plan::AllGather* gather = command.action_as_AllGather();
    gathers_rows |= gather != nullptr && !gather->even() && gather->over() == MeshAxis::Data;
    table.Add({collective.kind, HasMesh(program) ? NameOf(collective.axis) : "",
               FormatCount(std::ssize(collective.tensors)),
               Shortened(SpellBytes(program, collective, sizes)),
               repeats ? FormatCount(times(collective)) : "", ShortLine(command.source()),
               ModuleOf(command.source())});
    total += times(collective);
  }
  return absl::StrCat("\nCollectives: ", FormatCount(total), " a step\n", table.Format(),
                      gathers_rows ? "  An allgather's line needs the other devices' rows too, so "
                                     "every device holds that size.\n"
                                   : "");
}

std::string DescribeTraffic(const plan::Program& program, const MeshShape& mesh,
                            std::span<const StepTraffic> traffic) {
  std::string text;
  for (const auto& [axis, total, causes] : TrafficByAxis(program, mesh, traffic)) {
    Table table({"kind", ">times", ">whole tensors", ">sent", "source", "first in module"});
    for (const auto& [kind, source, own] :
         std::span(causes).first(std::min(causes.size(), kCausesShown))) {
      table.Add({kind, FormatCount(own.times), FormatAmount(own.bytes), FormatAmount(own.sent),
                 ShortLine(source), ModuleOf(source)});
    }
    absl::StrAppend(&text, "\nTraffic along the ", NameOf(axis), " axis: a device sends up to ",
                    FormatAmount(total.sent), " a step\n", table.Format());
    if (causes.size() > kCausesShown)
      absl::StrAppend(&text, "  and ", causes.size() - kCausesShown, " smaller causes\n");
  }
  return text;
}

}  // namespace lockstep::runtime
