// Writes a session's weights as transformers' save_pretrained does: in numbered .safetensors files,
// with an index.
//
// Each file has whole tensors, so a file's bytes come from many ranks. The first process makes the
// files with their headers, and then every process writes what its own ranks hold into its place.
// No weights pass between the processes, which must all see the same folder.

#ifndef RUNTIME_CHECKPOINT_WEIGHT_SHARDS_H_
#define RUNTIME_CHECKPOINT_WEIGHT_SHARDS_H_

#include <filesystem>

#include "absl/functional/function_ref.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

// Every process of the job calls this, and learns the outcome. A file holds at most `shard_bytes`
// of tensors, unless one alone is larger. The folder appears whole or not at all, and replaces only
// an earlier one of its kind. The first process calls `check_path` just before that.
absl::Status SaveWeightShards(Session& session, Job& job, const std::filesystem::path& folder,
                              int64_t shard_bytes, absl::FunctionRef<absl::Status()> check_path);

// Whether SaveWeightShards wrote it, and nothing has been put in it since.
bool IsShardFolder(const std::filesystem::path& folder);

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_WEIGHT_SHARDS_H_
