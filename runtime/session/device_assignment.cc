#include "runtime/session/device_assignment.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/backends/cpu/cpu_device.h"
#include "runtime/backends/cuda/backend.h"
#include "runtime/backends/cuda/workspace.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/distributed/collectives/host_group.h"
#include "runtime/distributed/job/launcher.h"
#include "runtime/plan/stages.h"
#include "runtime/session/cores.h"

namespace lockstep::runtime {
namespace {

constexpr int kMaxRanks = 1024;

std::string_view KindOf(plan::Backend backend) {
  return backend == plan::Backend::Cpu ? "cpu" : "cuda";
}

struct NamedDevice {
  std::string_view kind;
  int index = 0;
};

absl::StatusOr<NamedDevice> ParseDevice(std::string_view name) {
  const size_t colon = name.find(':');
  NamedDevice device{name.substr(0, colon)};
  if ((device.kind != "cpu" && device.kind != "cuda") ||
      (colon != std::string_view::npos &&
       (!absl::SimpleAtoi(name.substr(colon + 1), &device.index) || device.index < 0))) {
    return Invalid(Quoted(name),
                   " is not a device; write a list such as cpu:0,cpu:1 or cuda:0,cuda:1");
  }
  return device;
}

absl::StatusOr<std::vector<int>> ParseDevices(std::string_view list, plan::Backend backend) {
  std::vector<int> devices;
  std::string_view kind;
  for (const std::string_view name : absl::StrSplit(list, ',')) {
    LOCKSTEP_ASSIGN_OR_RETURN(const NamedDevice device,
                              ParseDevice(absl::StripAsciiWhitespace(name)));
    if (!devices.empty() && device.kind != kind) {
      return Invalid("the devices mix cpu and cuda; a plan runs on one kind");
    }
    kind = device.kind;
    if (std::ranges::count(devices, device.index) > 0) {
      return Invalid("the device ", kind, ":", device.index,
                     " is listed twice; give each rank its own number");
    }
    if (devices.size() == kMaxRanks) return Invalid("there are more than ", kMaxRanks, " devices");
    devices.push_back(device.index);
  }
  if (kind == KindOf(backend)) return devices;

  // Compiling again is no remedy on a machine that has no GPU to use.
  const absl::Status gpus = kind == "cuda" ? ListGpus().status() : absl::OkStatus();
  const std::string cannot = absl::StrCat("cannot use ", kind, ":", devices[0]);
  if (!gpus.ok()) return WithContext(cannot, gpus);
  return Invalid(cannot, ": the plan was compiled for ", KindOf(backend), "; use ", KindOf(backend),
                 ":0, or compile it again with --target ", kind);
}

// A machine's processes take its GPUs in turn, unless the launcher shows each only its own.
int DefaultGpu(std::span<const CoreClaim> claims, int process) {
  auto earlier =
      std::ranges::count(claims.first(process), claims[process].machine, &CoreClaim::machine);
  // LOCAL_RANK starts again in each container, as the GPUs' numbers do.
  if (claims.size() > 1) earlier = TorchLocalRank().value_or(earlier);
  if (earlier == 0) return 0;
  const absl::StatusOr<std::vector<GpuFacts>> gpus = ListGpus();
  return gpus.ok() && gpus->size() == 1 ? 0 : static_cast<int>(earlier);
}

// In a job, a launcher starts a process for each GPU.
absl::StatusOr<std::vector<int>> DefaultDevices(plan::Backend backend, int replica_ranks,
                                                int processes) {
  const bool divides =
      replica_ranks % processes == 0 && (processes == 1 || backend == plan::Backend::Cpu);
  const int count = divides ? replica_ranks / processes : 1;
  if (count > kMaxRanks) return Invalid("a replica has more than ", kMaxRanks, " devices");
  std::vector<int> devices(count);
  std::iota(devices.begin(), devices.end(), 0);
  return devices;
}

std::string InProcesses(int processes) {
  return processes > 1 ? absl::StrCat(" in ", processes, " processes") : "";
}

absl::StatusOr<MeshShape> FillMesh(MeshShape mesh, int ranks, int processes) {
  mesh.data = ranks / mesh.replica_ranks();
  if (mesh.ranks() == ranks) return mesh;
  return Invalid("a replica of the mesh ", FormatReplica(mesh), " takes ", mesh.replica_ranks(),
                 " devices, but there ", ranks == 1 ? "is " : "are ", ranks, InProcesses(processes),
                 "; give a multiple of ", mesh.replica_ranks(),
                 mesh.tensor * mesh.context > 1 ? ", or other sizes with --mesh" : "");
}

absl::StatusOr<std::vector<int32_t>> ParseShares(std::string_view split, const MeshShape& mesh,
                                                 int processes) {
  std::vector<int32_t> shares(mesh.data, 1);
  if (split.empty()) return shares;
  const std::vector<std::string_view> texts = absl::StrSplit(split, ',');
  if (texts.size() != shares.size()) {
    const bool plain = mesh.replica_ranks() == 1;
    const std::string_view holder = plain ? "device" : "replica";
    return Invalid("the split has ", CountOf(std::ssize(texts), "share"), " for ",
                   CountOf(mesh.data, holder),
                   plain ? "" : absl::StrCat(" of ", mesh.replica_ranks(), " devices"),
                   InProcesses(processes), "; give one share for each ", holder);
  }
  for (int replica = 0; replica < mesh.data; ++replica) {
    if (!absl::SimpleAtoi(texts[replica], &shares[replica]) || shares[replica] < 0) {
      return Invalid(Quoted(texts[replica]), " is not a share; write whole numbers such as 0,1,3");
    }
  }
  if (std::ranges::max(shares) == 0) {
    return Invalid("every share of the split is 0, so no device would get any rows");
  }
  return shares;
}

absl::StatusOr<std::vector<CoreClaim>> ShareClaims(Job& job, const CoreClaim& own) {
  std::vector<int64_t> words = {own.machine, own.ranks};
  words.insert(words.end(), own.allowed.begin(), own.allowed.end());
  LOCKSTEP_ASSIGN_OR_RETURN(const auto all, job.ShareWords(words));
  std::vector<CoreClaim> claims;
  claims.reserve(all.size());
  for (const std::vector<int64_t>& other : all) {
    claims.push_back({other[0], other[1], {other.begin() + 2, other.end()}});
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const auto quotas,
                            job.Share({reinterpret_cast<const char*>(own.quotas.data()),
                                       std::span(own.quotas).size_bytes()}));
  for (size_t process = 0; process < claims.size(); ++process) {
    std::vector<CpuQuota>& theirs = claims[process].quotas;
    theirs.resize(quotas[process].size() / sizeof(CpuQuota));
    if (!theirs.empty())
      std::memcpy(theirs.data(), quotas[process].data(), std::span(theirs).size_bytes());
  }
  return claims;
}

// Some share must not be 0.
std::vector<RowRange> Divide(RowRange rows, std::span<const int32_t> shares) {
  const int64_t total = std::accumulate(shares.begin(), shares.end(), int64_t{0});
  const auto scaled = [&](size_t rank) { return static_cast<__int128>(rows.count) * shares[rank]; };

  std::vector<RowRange> ranges(shares.size());
  int64_t left = rows.count;
  for (size_t rank = 0; rank < ranges.size(); ++rank) {
    ranges[rank].count = static_cast<int64_t>(scaled(rank) / total);
    left -= ranges[rank].count;
  }
  std::vector<size_t> order(ranges.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t rank) { return scaled(rank) % total; });
  for (int64_t i = 0; i < left; ++i) ++ranges[order[i]].count;
  int64_t next = rows.first;
  for (RowRange& range : ranges) range.first = std::exchange(next, next + range.count);
  return ranges;
}

}  // namespace

absl::StatusOr<DeviceAssignment> DeviceAssignment::Parse(std::string_view devices,
                                                         std::string_view split,
                                                         plan::Backend backend,
                                                         const MeshShape& replica) {
  Job alone;
  return Join(alone, devices, split, backend, replica);
}

absl::StatusOr<DeviceAssignment> DeviceAssignment::Join(Job& job, std::string_view devices,
                                                        std::string_view split,
                                                        plan::Backend backend,
                                                        const MeshShape& replica) {
  DeviceAssignment assignment;
  assignment.backend_ = backend;
  LOCKSTEP_ASSIGN_OR_RETURN(assignment.devices_,
                            devices.empty()
                                ? DefaultDevices(backend, replica.replica_ranks(), job.processes())
                                : ParseDevices(devices, backend));
  LOCKSTEP_ASSIGN_OR_RETURN(const auto claims, ShareClaims(job, ClaimCores(assignment.ranks())));
  if (devices.empty() && backend == plan::Backend::Cuda && job.processes() > 1) {
    assignment.devices_ = {DefaultGpu(claims, job.process())};
  }
  assignment.cores_a_rank_ = CoresARank(claims, job.process());
  assignment.threads_a_rank_ = runtime::ThreadsARank(assignment.cores_a_rank_, assignment.ranks());
  int ranks = 0;
  for (int process = 0; process < job.processes(); ++process) {
    if (process == job.process()) assignment.first_rank_ = ranks;
    ranks += assignment.ranks_by_process_.emplace_back(claims[process].ranks);
  }
  LOCKSTEP_ASSIGN_OR_RETURN(assignment.mesh_, FillMesh(replica, ranks, job.processes()));
  LOCKSTEP_ASSIGN_OR_RETURN(assignment.shares_,
                            ParseShares(split, assignment.mesh_, job.processes()));
  assignment.FindPools(job.process());
  return assignment;
}

void DeviceAssignment::FindPools(int process) {
  int ranks = 0;
  int replicas = 0;  // in the pools so far
  for (int last = 0; last < std::ssize(ranks_by_process_); ++last) {
    ranks += ranks_by_process_[last];
    if (ranks % mesh_.replica_ranks() != 0) continue;
    const int first = static_cast<int>(pools_.size());
    pools_.resize(last + 1, {first, last + 1 - first});
    const int earlier = std::exchange(replicas, ranks / mesh_.replica_ranks());
    if (process < first || process > last) continue;
    first_in_pool_ = earlier;
    end_of_pool_ = replicas;
  }
  if (std::ranges::all_of(pools_, [](const Pool& pool) { return pool.processes == 1; }))
    pools_.clear();
}

std::string DeviceAssignment::DeviceName(int rank) const {
  return absl::StrCat(KindOf(backend_), ":", devices_[rank]);
}

absl::StatusOr<std::unique_ptr<Device>> DeviceAssignment::OpenDevice(int rank) const {
  if (backend_ == plan::Backend::Cpu) return OpenCpuDevice(ThreadsARank());
  absl::StatusOr<std::unique_ptr<Device>> device = OpenCudaDevice(devices_[rank]);
  if (!device.ok()) return WithContext("cannot use " + DeviceName(rank), device.status());
  return device;
}

absl::StatusOr<std::unique_ptr<DeviceModel>> DeviceAssignment::OpenModel(int rank) const {
  if (backend_ == plan::Backend::Cuda) return ModelOfCudaDevice();
  return OpenDevice(rank);
}

absl::StatusOr<std::unique_ptr<CommunicatorGroup>> DeviceAssignment::Connect(
    std::span<Device* const> devices, Job* job, Seconds timeout) const {
  LOCKSTEP_ASSIGN_OR_RETURN(std::unique_ptr<CommunicatorGroup> hosts,
                            ConnectHosts({mesh_, ranks_have_own_cores(), job, ranks_by_process_}));
  if (backend_ == plan::Backend::Cpu) return hosts;
  return ConnectCudaDevices(devices, std::move(hosts), {first_rank_, mesh_, timeout});
}

std::vector<RowRange> DeviceAssignment::ByRank(std::span<const RowRange> rows,
                                               int first_replica) const {
  std::vector<RowRange> ranges(ranks());
  for (int rank = 0; rank < ranks(); ++rank)
    ranges[rank] = rows[PlaceOf(rank).Along(plan::MeshAxis::Data).rank - first_replica];
  return ranges;
}

std::vector<RowRange> DeviceAssignment::Split(int64_t rows) const {
  return ByRank(Divide({0, rows}, shares_), 0);
}

absl::StatusOr<std::vector<RowRange>> DeviceAssignment::SplitOwn(RowRange rows) const {
  const auto shares = std::span(shares_).subspan(first_in_pool_, end_of_pool_ - first_in_pool_);
  if (std::ranges::max(shares) == 0) {
    return Invalid("the split gives this process's devices no share, but it has data of its own");
  }
  return ByRank(Divide(rows, shares), first_in_pool_);
}

}  // namespace lockstep::runtime
