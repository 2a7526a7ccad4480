// The batches of a run, as one process of its job takes them.
//
// With {rank} in the path, each process reads its own data, and an epoch lasts until all have run
// out. Otherwise all read the same. Every process makes the same calls.

#ifndef RUNTIME_TRAIN_FEED_H_
#define RUNTIME_TRAIN_FEED_H_

#include <memory>
#include <optional>
#include <string_view>
#include "runtime/data/cursor.h"
#include "runtime/data/dataset.h"
#include "runtime/data/fingerprint.h"
#include "runtime/data/prefetcher.h"
#include "runtime/distributed/job/job.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

bool IsOwnData(std::string_view path);
std::string OwnPath(std::string_view path, const Job& job);

class Feed {
 public:
  static absl::StatusOr<std::unique_ptr<Feed>> Open(Job& job, const plan::Program& program,
                                                    std::string_view path,
                                                    const DataOptions& options);

  [[nodiscard]] bool own_data() const { return own_data_; }
  // After the steps that have succeeded. It may be moved before Start.
  Cursor& cursor() { return cursor_; }

  // Moves the cursor to where an earlier run stood. Other data is an error, unless it is
  // `new_data`.
  absl::Status Resume(DataPosition saved, bool new_data);

  // The cursor's position, for a run whose next batch was bad: if it can be, one from which the run
  // can go on once that batch is mended.
  DataPosition MendablePosition();

  // Starts to read ahead from the cursor, for this many steps.
  void Start(int64_t steps);

  // Runs the session on the next batch. An error starts with `name`, and names the batch where
  // that may be at fault.
  absl::Status Step(Session& session, PlanId id, std::string_view name,
                    const std::atomic<bool>* interrupt);

 private:
  Feed(Job& job, std::unique_ptr<Dataset> dataset, std::unique_ptr<DataFingerprint> fingerprint,
       bool own_data, Cursor cursor)
      : job_(job),
        dataset_(std::move(dataset)),
        fingerprint_(std::move(fingerprint)),
        own_data_(own_data),
        cursor_(std::move(cursor)) {}

  [[nodiscard]] int source() const { return own_data_ ? job_.process() : 0; }
  absl::Status CheckSameData(const DataPosition& saved);
  absl::StatusOr<Batch> Take();

  Job& job_;
  const std::unique_ptr<Dataset> dataset_;
  const std::unique_ptr<DataFingerprint> fingerprint_;
  const bool own_data_;
  Cursor cursor_;
  std::unique_ptr<Prefetcher> batches_;
  int64_t unread_ = 0;
  std::optional<absl::StatusOr<Batch>> next_;  // already shown to the session
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_FEED_H_
