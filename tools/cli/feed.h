// The batches of a run, as one process of its job takes them.
//
// With {rank} in the path, each process reads its own data, and an epoch lasts until all have run
// out. Otherwise all read the same. Every process makes the same calls.

#ifndef TOOLS_CLI_FEED_H_
#define TOOLS_CLI_FEED_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/data/dataset.h"
#include "runtime/data/prefetcher.h"
#include "runtime/job/job.h"
#include "runtime/session/session.h"

namespace lockstep::cli {

bool IsOwnData(std::string_view path);

class Feed {
 public:
  static absl::StatusOr<std::unique_ptr<Feed>> Open(runtime::Job& job, const plan::Program& program,
                                                    std::string_view path,
                                                    const runtime::DataOptions& options);

  [[nodiscard]] bool own_data() const { return own_data_; }
  [[nodiscard]] int64_t steps_an_epoch() const { return steps_an_epoch_; }

  // Starts to read ahead, for this many steps.
  void Start(int64_t steps);

  // Runs the session on the next batch. An error names the step, and the batch where it may be at
  // fault.
  absl::Status Step(runtime::Session& session);

 private:
  Feed(runtime::Job& job, std::unique_ptr<runtime::Dataset> dataset, bool own_data,
       int64_t steps_an_epoch)
      : job_(job),
        dataset_(std::move(dataset)),
        own_data_(own_data),
        steps_an_epoch_(steps_an_epoch) {}

  runtime::Job& job_;
  const std::unique_ptr<runtime::Dataset> dataset_;
  const bool own_data_;
  const int64_t steps_an_epoch_;
  std::unique_ptr<runtime::Prefetcher> batches_;
  int64_t taken_ = 0;
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_FEED_H_
