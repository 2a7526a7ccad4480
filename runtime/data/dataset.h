// The batches of a run: a folder with one file a batch, or one file of whole arrays cut into rows.
//
// Batches are numbered from 0 through all epochs. A batch depends only on its number, the options
// and the start, never on which were read before it.

#ifndef RUNTIME_DATA_DATASET_H_
#define RUNTIME_DATA_DATASET_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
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
  std::string_view batch_size_flag = "--batch-size";  // for messages
};

// One thread at a time may use a dataset.
class Dataset {
 public:
  // `program` must outlive the dataset.
  static absl::StatusOr<std::unique_ptr<Dataset>> Open(const std::filesystem::path& path,
                                                       const plan::Program& program,
                                                       const DataOptions& options);
  virtual ~Dataset() = default;

  // An epoch goes through items: the rows of whole arrays, or a folder's files.
  [[nodiscard]] virtual bool is_folder() const = 0;
  [[nodiscard]] int64_t items() const { return items_; }
  [[nodiscard]] int64_t items_a_batch() const { return items_a_batch_; }

  // A folder's files, by item; or else the file of whole arrays.
  [[nodiscard]] virtual std::span<const std::filesystem::path> files() const { return {}; }
  [[nodiscard]] virtual const TensorFile* arrays() const { return nullptr; }

  // Makes batch 0 the one that follows the first `taken` items of an epoch.
  void StartAt(int64_t epoch, int64_t taken) {
    start_epoch_ = epoch;
    start_item_ = taken;
  }

  // What a folder holds beside its batches.
  [[nodiscard]] virtual std::vector<std::string> UnreadNames() const { return {}; }

  // A folder's files go in natural order, where 2 comes before 10. This gives them the order of a
  // run that an earlier release began.
  virtual void UseByteOrder() {}

  absl::StatusOr<Batch> Read(int64_t number);

 protected:
  Dataset(const plan::Program& program, const DataOptions& options, int64_t items,
          int64_t items_a_batch)
      : program_(program), options_(options), items_(items), items_a_batch_(items_a_batch) {}

  // The item at a position in the epoch being read.
  [[nodiscard]] int64_t ItemAt(int64_t position) const {
    return options_.shuffle ? order_[position] : position;
  }

  // The batch that starts at a position in the epoch being read.
  virtual absl::StatusOr<Batch> ReadFrom(int64_t first) = 0;

  const plan::Program& program_;
  const DataOptions options_;

 private:
  const int64_t items_;
  const int64_t items_a_batch_;
  int64_t start_epoch_ = 0;
  int64_t start_item_ = 0;
  int64_t ordered_epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DATA_DATASET_H_
