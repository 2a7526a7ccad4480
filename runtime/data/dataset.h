// The batches of a run: a folder with one file a batch, or one file of whole arrays cut into rows.
//
// Batches are numbered from 0 through all epochs. A batch depends only on its number and the
// options, never on which were read before it.

#ifndef RUNTIME_DATA_DATASET_H_
#define RUNTIME_DATA_DATASET_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// The program's inputs, with the element types that it wants, ready to read without the disk.
struct Batch {
  TensorSet contents;
  std::shared_ptr<const TensorFile> file;  // keeps mapped tensors alive
  std::string origin;                      // its file or its rows, for messages
};

struct DataOptions {
  std::optional<int64_t> batch_size;  // for whole arrays; the last batch of an epoch may be short
  bool shuffle = false;               // the rows of whole arrays, or the files of a folder
  int64_t seed = 0;
};

// One thread at a time may use a dataset.
class Dataset {
 public:
  // `program` must outlive the dataset.
  static absl::StatusOr<std::unique_ptr<Dataset>> Open(const std::filesystem::path& path,
                                                       const plan::Program& program,
                                                       const DataOptions& options);
  virtual ~Dataset() = default;

  [[nodiscard]] int64_t batches_an_epoch() const { return batches_; }

  absl::StatusOr<Batch> Read(int64_t number);

 protected:
  // An epoch goes through `items` things (rows or files) in `batches` batches.
  Dataset(const plan::Program& program, const DataOptions& options, int64_t items, int64_t batches)
      : program_(program), options_(options), items_(items), batches_(batches) {}

  // The item at a position in the epoch being read.
  [[nodiscard]] int64_t ItemAt(int64_t position) const {
    return options_.shuffle ? order_[position] : position;
  }

  virtual absl::StatusOr<Batch> ReadInEpoch(int64_t index) = 0;

  const plan::Program& program_;
  const DataOptions options_;
  const int64_t items_;

 private:
  const int64_t batches_;
  int64_t ordered_epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DATA_DATASET_H_
