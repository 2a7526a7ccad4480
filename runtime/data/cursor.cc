#include "runtime/data/cursor.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace lockstep::runtime {
namespace {

using Source = DataPosition::Source;

int64_t BatchesOf(int64_t items, int64_t batch) { return items == 0 ? 0 : (items - 1) / batch + 1; }

// Such as "120 rows", or "4 files and 3 files" for two processes.
std::string Describe(const std::vector<Source>& sources) {
  if (sources.size() > 2) {
    int64_t items = 0;
    for (const Source& source : sources) items += source.items;
    return absl::StrCat(Describe({{sources[0].files, items}}), " in ", sources.size(),
                        " processes");
  }
  std::string text;
  for (const Source& source : sources) {
    absl::StrAppend(&text, text.empty() ? "" : " and ",
                    CountOf(source.items, source.files ? "file" : "row"));
  }
  return text;
}

bool SameSizes(const std::vector<Source>& a, const std::vector<Source>& b) {
  const auto size = [](const Source& source) { return std::pair(source.files, source.items); };
  return std::ranges::equal(a, b, {}, size, size);
}

}  // namespace

int64_t Cursor::BatchesAnEpoch(int source) const {
  return BatchesOf(position_.sources[source].items, batch_items_[source]);
}

int64_t Cursor::BatchesLeft(int source) const {
  const Source& own = position_.sources[source];
  return BatchesOf(own.items - own.taken, batch_items_[source]);
}

int64_t Cursor::StepsAnEpoch() const {
  int64_t steps = 0;
  for (int i = 0; i < std::ssize(batch_items_); ++i) steps = std::max(steps, BatchesAnEpoch(i));
  return steps;
}

int64_t Cursor::StepsLeftInEpoch() const {
  int64_t steps = 0;
  for (int i = 0; i < std::ssize(batch_items_); ++i) steps = std::max(steps, BatchesLeft(i));
  return steps;
}

int64_t Cursor::BatchesIn(int64_t steps, int source) const {
  const int64_t later = std::max<int64_t>(0, steps - StepsLeftInEpoch());
  const int64_t own = BatchesAnEpoch(source);
  return std::min(steps, BatchesLeft(source)) + later / StepsAnEpoch() * own +
         std::min(own, later % StepsAnEpoch());
}

void Cursor::Advance() {
  for (size_t i = 0; i < batch_items_.size(); ++i) {
    Source& source = position_.sources[i];
    source.taken += std::min(batch_items_[i], source.items - source.taken);
  }
  EndEpochIfExhausted();
}

void Cursor::Rewind() {
  position_.epochs = 0;
  for (Source& source : position_.sources) source.taken = 0;
}

void Cursor::EndEpochIfExhausted() {
  if (StepsLeftInEpoch() > 0) return;
  ++position_.epochs;
  for (Source& source : position_.sources) source.taken = 0;
}

absl::Status Cursor::CheckSameData(const DataPosition& saved) const {
  const std::vector<Source>& sources = position_.sources;
  // A trainer in Python keeps its own place.
  if (std::ranges::all_of(saved.sources, [](const Source& source) { return source.items == 0; }))
    return absl::OkStatus();
  if (!SameSizes(sources, saved.sources))
    return Invalid("it had ", Describe(saved.sources), ", and this has ", Describe(sources));
  for (size_t i = 0; i < sources.size(); ++i) {
    const std::optional<uint64_t>& earlier = saved.sources[i].fingerprint;
    if (!earlier || earlier == sources[i].fingerprint) continue;
    return Invalid("the ", sources[i].files ? "files" : "rows",
                   sources.size() > 1 ? absl::StrCat(" of process ", i) : "", " hold other values");
  }
  return absl::OkStatus();
}

absl::Status Cursor::MoveTo(const DataPosition& saved) {
  position_.byte_order = saved.byte_order && std::ranges::any_of(saved.sources, &Source::files);
  if (saved.seed != position_.seed) {
    return Invalid("its run had --seed ", saved.seed, ", not ", position_.seed,
                   "; give the same to go on");
  }
  if (saved.shuffle != position_.shuffle) {
    return Invalid(saved.shuffle ? "its run had --shuffle; give that"
                                 : "its run had no --shuffle; leave that out",
                   " to go on");
  }
  std::vector<Source>& sources = position_.sources;
  Rewind();
  position_.epochs = saved.epochs;
  if (saved.mendable ? sources.size() == saved.sources.size() : SameSizes(sources, saved.sources)) {
    for (size_t i = 0; i < sources.size(); ++i)
      sources[i].taken = std::min(saved.sources[i].taken, sources[i].items);
  }
  EndEpochIfExhausted();
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
