#include "runtime/session/layout.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/base/threads.h"
#include "runtime/cpu/cpu_device.h"

namespace lockstep::runtime {
namespace {

constexpr int kMaxRanks = 1024;

absl::StatusOr<int> ParseDevice(std::string_view name) {
  const size_t colon = name.find(':');
  const std::string_view backend = name.substr(0, colon);
  int index = 0;
  if ((backend != "cpu" && backend != "cuda") ||
      (colon != std::string_view::npos &&
       (!absl::SimpleAtoi(name.substr(colon + 1), &index) || index < 0))) {
    return Invalid(Quoted(name), " is not a device; write a list such as cpu:0,cpu:1");
  }
  if (backend == "cuda") {
    return absl::UnimplementedError(absl::StrCat(
        "cannot use ", name, ": this build of Lockstep has no CUDA back end; use cpu:0"));
  }
  return index;
}

}  // namespace

absl::StatusOr<Layout> Layout::Parse(std::string_view devices, std::string_view split) {
  Layout layout;
  layout.members_.clear();
  for (const std::string_view name : absl::StrSplit(devices, ',')) {
    LOCKSTEP_ASSIGN_OR_RETURN(const int device, ParseDevice(absl::StripAsciiWhitespace(name)));
    if (std::ranges::count(layout.members_, device, &Member::device) > 0) {
      return Invalid("the device cpu:", device, " is listed twice; give each rank its own number");
    }
    if (layout.ranks() == kMaxRanks) return Invalid("there are more than ", kMaxRanks, " devices");
    layout.members_.push_back({device, 1});
  }
  if (split.empty()) return layout;

  const std::vector<std::string_view> shares = absl::StrSplit(split, ',');
  if (shares.size() != layout.members_.size()) {
    return Invalid("the split has ", CountOf(std::ssize(shares), "share"), " for ",
                   CountOf(layout.ranks(), "device"), "; give one share for each device");
  }
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    int32_t& share = layout.members_[rank].share;
    if (!absl::SimpleAtoi(shares[rank], &share) || share < 0) {
      return Invalid(Quoted(shares[rank]), " is not a share; write whole numbers such as 0,1,3");
    }
  }
  if (std::ranges::count(layout.members_, 0, &Member::share) == layout.ranks()) {
    return Invalid("every share of the split is 0, so no device would get any rows");
  }
  return layout;
}

std::string Layout::DeviceName(int rank) const {
  return absl::StrCat("cpu:", members_[rank].device);
}

int Layout::ThreadsARank() const { return std::max(1, AvailableCores() / ranks()); }

absl::StatusOr<std::unique_ptr<Device>> Layout::OpenDevice(int rank) const {
  return OpenCpuDevice(ThreadsARank());
}

std::vector<RowRange> Layout::Split(int64_t rows) const {
  __int128 total = 0;
  for (const Member& member : members_) total += member.share;
  const auto scaled = [&](int rank) { return static_cast<__int128>(rows) * members_[rank].share; };

  std::vector<RowRange> ranges(members_.size());
  int64_t left = rows;
  for (int rank = 0; rank < ranks(); ++rank) {
    ranges[rank].count = static_cast<int64_t>(scaled(rank) / total);
    left -= ranges[rank].count;
  }
  std::vector<int> order(members_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int rank) { return scaled(rank) % total; });
  for (int64_t i = 0; i < left; ++i) ++ranges[order[i]].count;
  for (int rank = 1; rank < ranks(); ++rank) {
    ranges[rank].first = ranges[rank - 1].first + ranges[rank - 1].count;
  }
  return ranges;
}

}  // namespace lockstep::runtime
