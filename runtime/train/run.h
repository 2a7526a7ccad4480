// `lockstep run`: the loop of steps, and the files that it leaves.

#ifndef RUNTIME_TRAIN_RUN_H_
#define RUNTIME_TRAIN_RUN_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/data/dataset.h"
#include "runtime/distributed/job/join.h"

namespace lockstep::runtime {

struct RunOptions {
  std::string plan;
  std::string data;
  std::string out;
  std::vector<std::string> weights;
  int64_t epochs = 1;
  std::optional<int64_t> steps;
  DataOptions data_options;
  std::string devices;  // empty for those of one replica
  std::string mesh;     // empty for the plan's own sizes
  std::string split;
  int64_t timeout_seconds = kDefaultTimeout.count();
  std::optional<int64_t> memory_limit;
  std::optional<int64_t> checkpoint_every;
  std::optional<int64_t> checkpoint_seconds;
  std::optional<int64_t> max_shard_bytes;  // the trained weights become a folder of such shards
  bool resume = false;
  bool new_data = false;
  bool profile = false;

  // Evaluation while training. The first two come together.
  std::string eval_plan;
  std::string eval_data;
  std::optional<int64_t> eval_every;  // by default, at the end of each epoch
  std::optional<int64_t> eval_batch_size;
};

using Joiner = std::function<absl::StatusOr<std::unique_ptr<Job>>(Seconds timeout)>;

// Progress and warnings go to the standard error, and an evaluation's means to the standard output.
// Of a job's processes only the first writes those, and the results. A failure is printed here, by
// one process, and returned with an empty message.
absl::Status Run(const RunOptions& options, const Joiner& join = JoinJob);

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_RUN_H_
