// The batches of a run, as one process of its job takes them.
//
// With {rank} in the path, each process reads its own data, and an epoch lasts until all have run
// out. Otherwise all read the same. Every process makes the same calls.

#ifndef TOOLS_CLI_FEED_H_
#define TOOLS_CLI_FEED_H_

#include <memory>
#include <optional>
#include <string_view>
#include "runtime/data/cursor.h"
#include "runtime/data/dataset.h"
#include "runtime/data/fingerprint.h"
#include "runtime/data/prefetcher.h"
#include "runtime/job/job.h"
#include "runtime/session/session.h"

namespace lockstep::cli {

bool IsOwnData(std::string_view path);
std::string OwnPath(std::string_view path, const runtime::Job& job);

class Feed {
 public:
  static absl::StatusOr<std::unique_ptr<Feed>> Open(runtime::Job& job, const plan::Program& program,
                                                    std::string_view path,
                                                    const runtime::DataOptions& options);

  [[nodiscard]] bool own_data() const { return own_data_; }
  // After the steps that have succeeded. It may be moved before Start.
  runtime::Cursor& cursor() { return cursor_; }

  // Moves the cursor to where an earlier run stood. Other data is an error, unless it is
  // `new_data`.
  absl::Status Resume(runtime::DataPosition saved, bool new_data);

  // The cursor's position, for a run whose next batch was bad: if it can be, one from which the run
  // can go on once that batch is mended.
  runtime::DataPosition MendablePosition();

  // Starts to read ahead from the cursor, for this many steps.
  void Start(int64_t steps);

  // Runs the session on the next batch. An error starts with `name`, and names the batch where
  // that may be at fault.
  absl::Status Step(runtime::Session& session, runtime::PlanId id, std::string_view name,
                    const std::atomic<bool>* interrupt);

 private:
  Feed(runtime::Job& job, std::unique_ptr<runtime::Dataset> dataset,
       std::unique_ptr<runtime::DataFingerprint> fingerprint, bool own_data, runtime::Cursor cursor)
      : job_(job),
        dataset_(std::move(dataset)),
        fingerprint_(std::move(fingerprint)),
        own_data_(own_data),
        cursor_(std::move(cursor)) {}

  [[nodiscard]] int source() const { return own_data_ ? job_.process() : 0; }
  absl::Status CheckSameData(const runtime::DataPosition& saved);
  absl::StatusOr<runtime::Batch> Take();

  runtime::Job& job_;
  const std::unique_ptr<runtime::Dataset> dataset_;
  const std::unique_ptr<runtime::DataFingerprint> fingerprint_;
  const bool own_data_;
  runtime::Cursor cursor_;
  std::unique_ptr<runtime::Prefetcher> batches_;
  int64_t unread_ = 0;
  std::optional<absl::StatusOr<runtime::Batch>> next_;  // already shown to the session
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_FEED_H_
