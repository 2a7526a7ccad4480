#include "runtime/report/roofline.h"

#include <algorithm>
#include <map>
#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/executor/library_command.h"
#include "runtime/plan/effects.h"
#include "runtime/plan/stages.h"
#include "runtime/report/inspect_commands.h"
#include "runtime/report/table.h"

namespace lockstep::runtime {
namespace {

// From NVIDIA's data sheets, without sparsity.
constexpr auto kGpus = std::to_array<GpuPeaks>({
    {"a100", "A100 SXM 80GB", 312e12, 156e12, 19.5e12, 2.039e12},
    {"h100", "H100 SXM", 989e12, 494e12, 67e12, 3.35e12},
    {"h200", "H200 SXM", 989e12, 494e12, 67e12, 4.8e12},
});

// Round figures, for comparing the stages of a pipeline on CPUs.
constexpr GpuPeaks kCore = {"cpu", "core", 100e9, 100e9, 100e9, 10e9};

// A launch's cost counts vector instructions of this many lanes.
constexpr double kOperationsACost = 8;

template <typename Call>
double PeakFor(const GpuPeaks& gpu, const Call& call) {
  return call.dtype() != plan::DType::F32 ? gpu.half : call.tf32() ? gpu.tf32 : gpu.single;
}

double PeakFor(const GpuPeaks& gpu, const plan::Command& command) {
  if (const auto* call = command.action_as_MatMul()) return PeakFor(gpu, *call);
  if (const auto* call = command.action_as_Convolution()) return PeakFor(gpu, *call);
  return command.action_as_Attention() ? gpu.half : gpu.single;
}

class Counter {
 public:
  Counter(const plan::Program& program, const Forecast& forecast, DeviceModel& device, int rank,
          Roofline& roofline)
      : program_(program),
        forecast_(forecast),
        device_(device),
        rank_(rank),
        roofline_(roofline),
        peaks_(roofline.gpu != nullptr                               ? *roofline.gpu
               : forecast.assignment.backend() == plan::Backend::Cpu ? kCore
                                                                     : kGpus[1]),
        sizes_(program, forecast.assignment.PlaceOf(rank)) {}

  absl::Status Run() {
    LOCKSTEP_RETURN_IF_ERROR(sizes_.Bind(forecast_.symbols, forecast_.rows[rank_]));
    const CommandRange range = CommandsOfRank(program_, forecast_.assignment.PlaceOf(rank_));
    LOCKSTEP_RETURN_IF_ERROR(FollowRange(range.first, range.end, 1));
    if (seconds_ > roofline_.seconds) {
      roofline_.seconds = seconds_;
      roofline_.outside_seconds = outside_seconds_;
    }
    return absl::OkStatus();
  }

 private:
  absl::Status FollowRange(uint32_t first, uint32_t end, int64_t times) {
    for (uint32_t at = first; at < end; ++at) {
      const plan::Command& command = *program_.commands()->Get(at);
      if (const plan::Repeat* loop = command.action_as_Repeat()) {
        LOCKSTEP_RETURN_IF_ERROR(FollowLoop(*loop, at, times));
        at = EndOfBody(program_, at);
      } else if (const plan::Scan* scan = command.action_as_Scan()) {
        // Only the data knows the trips of a While and the side of a Branch, so those count once.
        const uint32_t last = EndOfBody(program_, at);
        LOCKSTEP_RETURN_IF_ERROR(FollowRange(at + 1, last, times * sizes_[scan->length()]));
        at = last;
      } else if (const plan::ReadSize* read = command.action_as_ReadSize()) {
        LOCKSTEP_RETURN_IF_ERROR(SetAsForecast(*read, forecast_, sizes_));
      } else if (const std::optional<CollectiveCommand> collective = CollectiveAt(program_, at)) {
        roofline_.traffic[at] +=
            TrafficOf(program_, *collective, sizes_, forecast_.assignment.mesh(), times);
      } else {
        LOCKSTEP_RETURN_IF_ERROR(Count(command, times, roofline_.commands[at]));
      }
    }
    return absl::OkStatus();
  }

  // Its whole rounds are alike, and then comes the rest.
  absl::Status FollowLoop(const plan::Repeat& loop, uint32_t at, int64_t times) {
    const int64_t step = sizes_[loop.step()];
    const int64_t whole = step > 0 ? sizes_[loop.rows()] / step : 0;
    for (const auto& [done, rounds] :
         {std::pair(int64_t{0}, whole), std::pair(whole * step, int64_t{1})}) {
      LOCKSTEP_ASSIGN_OR_RETURN(const bool entered, sizes_.EnterRepeat(loop, done));
      if (!entered || rounds <= 0) continue;
      roofline_.commands[at].calls += times * rounds;
      LOCKSTEP_RETURN_IF_ERROR(FollowRange(at + 1, EndOfBody(program_, at), times * rounds));
    }
    return absl::OkStatus();
  }

  absl::Status Count(const plan::Command& command, int64_t times, CommandCost& total) {
    double operations = 0;
    double bytes = 0;
    const plan::Launch* launch = command.action_as_Launch();
    if (LibraryCommand::Covers(command)) {
      LibraryCommand call(command);
      LOCKSTEP_RETURN_IF_ERROR(call.Resolve(sizes_, device_));
      operations = call.operations();
      bytes = call.bytes();
    } else if (launch != nullptr || command.action_as_Copy() != nullptr) {
      for (const uint32_t buffer : BuffersOf(command))
        bytes += static_cast<double>(sizes_[program_.buffers()->Get(buffer)->bytes()]);
      if (launch != nullptr) operations = kOperationsACost * sizes_[launch->cost()];
      if (launch != nullptr && launch->bytes() >= 0) bytes = sizes_[launch->bytes()];
    } else {
      return absl::OkStatus();
    }
    const double seconds =
        times * std::max(operations / PeakFor(peaks_, command), bytes / peaks_.bytes);
    total = {total.calls + times, total.operations + times * operations,
             total.bytes + times * bytes, total.seconds + seconds};
    seconds_ += seconds;
    if (!LibraryCommand::Covers(command)) outside_seconds_ += seconds;
    return absl::OkStatus();
  }

  const plan::Program& program_;
  const Forecast& forecast_;
  DeviceModel& device_;
  const int rank_;
  Roofline& roofline_;
  const GpuPeaks& peaks_;
  Sizes sizes_;
  double seconds_ = 0;
  double outside_seconds_ = 0;
};

}  // namespace

std::vector<std::string> KnownGpus() {
  std::vector<std::string> names;
  names.reserve(kGpus.size());
  for (const GpuPeaks& gpu : kGpus) names.emplace_back(gpu.name);
  return names;
}

absl::StatusOr<Roofline> EstimateRoofline(const plan::Program& program, const Forecast& forecast,
                                          std::string_view gpu) {
  Roofline roofline;
  if (const auto* found = std::ranges::find(kGpus, gpu, &GpuPeaks::name); found != kGpus.end())
    roofline.gpu = found;
  if (roofline.gpu != nullptr && program.target()->backend() != plan::Backend::Cuda)
    return Invalid("--gpu needs a plan that was compiled with --target cuda");
  if (!forecast.missing.empty()) {
    if (roofline.gpu == nullptr) return roofline;
    return Invalid("--gpu needs these sizes:\n", AskForSizes(program, forecast));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const auto device, forecast.assignment.OpenModel(0));
  roofline.commands.resize(program.commands()->size());
  roofline.traffic.resize(program.commands()->size());
  const MeshShape& mesh = forecast.assignment.mesh();
  for (int rank = 0; rank < mesh.replica_ranks(); rank += mesh.Stride(plan::MeshAxis::Pipeline))
    LOCKSTEP_RETURN_IF_ERROR(Counter(program, forecast, *device, rank, roofline).Run());
  return roofline;
}

std::string DescribeRoofline(const plan::Program& program, const Roofline& roofline,
                             const std::optional<Sizes>& sizes) {
  if (roofline.commands.empty()) return "";
  using Work = std::array<std::string, 3>;  // name, source, detail
  std::map<Work, CommandCost> totals;
  std::vector<Work> order;
  for (uint32_t at = 0; at < roofline.commands.size(); ++at) {
    const CommandCost& cost = roofline.commands[at];
    const plan::Command& command = *program.commands()->Get(at);
    if (cost.calls == 0 || command.action_as_Repeat()) continue;
    const auto [name, detail] = DescribeWork(program, command, sizes);
    const Work work = {name, ShortLine(command.source()), Shortened(detail)};
    CommandCost& total = totals[work];
    if (total.calls == 0) order.push_back(work);
    total = {total.calls + cost.calls, total.operations + cost.operations, total.bytes + cost.bytes,
             total.seconds + cost.seconds};
  }
  const auto figure = [](double value) { return absl::StrFormat("%.3f", value); };
  Table table({"command", ">calls", ">GFLOP", ">MB", ">estimated ms", "source", "ops or shapes"});
  for (const Work& work : order) {
    const CommandCost& total = totals.at(work);
    table.Add({work[0], FormatCount(total.calls), figure(total.operations / 1e9),
               figure(total.bytes / 1e6), roofline.gpu ? figure(1e3 * total.seconds) : "", work[1],
               work[2]});
  }
  const bool staged = CompiledMesh(program).pipeline > 1;
  std::string text = absl::StrCat("\nWork in a step, on the first device",
                                  staged ? " of each stage\n" : "\n", table.Format());
  if (roofline.gpu == nullptr) return text;
  return absl::StrFormat(
      "%s\nRoofline estimate for an %s: %.3f ms a step%s, of which %.1f%% is outside products, "
      "convolutions and attention\n  It is no measurement: it takes each command at the GPU's peak "
      "rates, and leaves out launches and collectives.\n",
      text, roofline.gpu->title, 1e3 * roofline.seconds, staged ? " in the busiest stage" : "",
      roofline.seconds > 0 ? 100 * roofline.outside_seconds / roofline.seconds : 0);
}

}  // namespace lockstep::runtime
