#include "tools/cli/feed.h"

#include <algorithm>

#include <utility>
#include "absl/strings/str_replace.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/job/facts.h"
#include "runtime/session/job_batches.h"
#include "tools/cli/errors.h"

namespace lockstep::cli {
namespace {

using runtime::WithContext;

constexpr std::string_view kRank = "{rank}";

}  // namespace

bool IsOwnData(std::string_view path) { return path.find(kRank) != std::string_view::npos; }

std::string OwnPath(std::string_view path, const runtime::Job& job) {
  return absl::StrReplaceAll(path, {{kRank, absl::StrCat(job.process())}});
}

absl::StatusOr<std::unique_ptr<Feed>> Feed::Open(runtime::Job& job, const plan::Program& program,
                                                 std::string_view path,
                                                 const runtime::DataOptions& options) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto dataset,
                            runtime::Dataset::Open(OwnPath(path, job), program, options));
  const std::vector<std::string> unread = dataset->UnreadNames();
  if (!unread.empty() && (job.process() == 0 || IsOwnData(path))) {
    PrintWarning(absl::StrCat(OwnPath(path, job), ": these are not read, since they are hidden or ",
                              "are no .safetensors or .npz files: ", runtime::QuotedList(unread)));
  }
  auto fingerprint = runtime::DataFingerprint::Take(*dataset, program, options);
  const std::vector<int64_t> own = {dataset->is_folder() ? 1 : 0, dataset->items(),
                                    dataset->items_a_batch(),
                                    static_cast<int64_t>(fingerprint->value())};
  LOCKSTEP_ASSIGN_OR_RETURN(auto sources, job.ShareWords(own));
  if (!IsOwnData(path)) {
    // Each step compares the copies, and can say where they differ.
    sources = {{own[0], own[1], own[2], sources[0][3]}};
    LOCKSTEP_RETURN_IF_ERROR(runtime::RequireSame(
        job, {{"the number of batches in --data", absl::StrCat((own[1] - 1) / own[2] + 1)}}));
  }
  runtime::DataPosition start{.shuffle = options.shuffle, .seed = options.seed};
  std::vector<int64_t> batch_items;
  for (const std::vector<int64_t>& source : sources) {
    start.sources.push_back(
        {.files = source[0] != 0, .items = source[1], .fingerprint = source[3]});
    batch_items.push_back(source[2]);
  }
  return std::unique_ptr<Feed>(new Feed(job, std::move(dataset), std::move(fingerprint),
                                        IsOwnData(path),
                                        {std::move(start), std::move(batch_items)}));
}

absl::Status Feed::CheckSameData(const runtime::DataPosition& saved) {
  if (!saved.mendable) return cursor_.CheckSameData(saved);
  const runtime::DataPosition::Source& earlier = saved.sources[0];
  const absl::StatusOr<uint64_t> now = fingerprint_->OfFirstItems(earlier.taken);
  if (cursor_.position().sources.size() == 1 && now.ok() && *now == earlier.fingerprint)
    return absl::OkStatus();
  return runtime::Invalid("the ", earlier.files ? "files" : "rows",
                          " that the run had taken hold other values");
}

absl::Status Feed::Resume(runtime::DataPosition saved, bool new_data) {
  const absl::Status same = CheckSameData(saved);
  if (!same.ok()) saved.mendable = false;
  LOCKSTEP_RETURN_IF_ERROR(cursor_.MoveTo(saved));
  if (same.ok() || new_data) return absl::OkStatus();
  return runtime::Invalid("--data is not the data of its run: ", same.message(),
                          "\nnote: give the same data, or add --new-data to train on with this");
}

runtime::DataPosition Feed::MendablePosition() {
  runtime::DataPosition position = cursor_.position();
  // By now a job's processes can no longer agree on it. A fingerprint knows only the natural order.
  if (job_.processes() > 1 || position.epochs > 0 || position.byte_order) return position;
  const absl::StatusOr<uint64_t> taken = fingerprint_->OfFirstItems(position.sources[0].taken);
  if (!taken.ok()) return position;
  position.sources[0].fingerprint = *taken;
  position.mendable = true;
  return position;
}

void Feed::Start(int64_t steps) {
  batches_.reset();
  next_.reset();
  if (cursor_.position().byte_order) dataset_->UseByteOrder();
  dataset_->StartAt(cursor_.position().epochs, cursor_.position().sources[source()].taken);
  unread_ = cursor_.BatchesIn(steps, source());
  batches_ = std::make_unique<runtime::Prefetcher>(*dataset_, 0, unread_);
}

absl::StatusOr<runtime::Batch> Feed::Take() {
  if (next_) return *std::exchange(next_, std::nullopt);
  --unread_;
  return batches_->Next();
}

absl::Status Feed::Step(runtime::Session& session, runtime::PlanId id, std::string_view name,
                        const std::atomic<bool>* interrupt) {
  const plan::Program& program = session.program(id);
  const bool has_data = cursor_.BatchesIn(1, source()) > 0;
  const absl::StatusOr<runtime::Batch> batch = has_data ? Take() : runtime::Batch{};
  if (!batch.ok()) return WithContext(name, batch.status());
  const runtime::TensorMap& tensors = batch->contents.tensors;
  const auto in_batch = [&](const absl::Status& status) {
    if (status.ok()) return status;
    return WithContext(has_data ? absl::StrCat(name, " (", batch->origin, ")") : name, status);
  };
  if (has_data) LOCKSTEP_RETURN_IF_ERROR(in_batch(runtime::CountRows(program, tensors).status()));

  runtime::StepOptions options{.plan = id, .interrupt = interrupt};
  if (has_data) options.check_copy = [&] { return fingerprint_->CheckUnchanged(*batch); };
  if (own_data_) {
    const auto own = runtime::JoinBatches(job_, program, has_data ? &tensors : nullptr);
    if (!own.ok()) return WithContext(name, own.status());
    options.part = own->part;
    LOCKSTEP_RETURN_IF_ERROR(in_batch(session.Step(own->contents.tensors, options)));
  } else {
    LOCKSTEP_RETURN_IF_ERROR(WithContext(name, runtime::RequireSameBatch(job_, program, tensors)));
    if (session.layout().backend() == plan::Backend::Cuda && unread_ > 0) next_ = Take();
    if (next_ && next_->ok()) options.next = &(*next_)->contents.tensors;
    LOCKSTEP_RETURN_IF_ERROR(in_batch(session.Step(tensors, options)));
  }
  cursor_.Advance();
  return absl::OkStatus();
}

}  // namespace lockstep::cli
