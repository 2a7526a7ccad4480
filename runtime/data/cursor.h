// Where a run is in its data.
//
// A job has one source that all its processes read, or one for each. A source is so many items:
// rows of whole arrays, or files. Each step takes a batch of items from every source that has some
// left, and the epoch ends when none has. Counting items, not batches, lets a run go on from the
// same row with another batch size. Every process keeps the position of all the sources.

#ifndef RUNTIME_DATA_CURSOR_H_
#define RUNTIME_DATA_CURSOR_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace lockstep::runtime {

struct DataPosition {
  struct Source {
    bool files = false;  // or else rows
    int64_t items = 0;
    int64_t taken = 0;  // in this epoch
    // Of the items, or with `mendable` of those taken. Older checkpoints have none.
    std::optional<uint64_t> fingerprint;
  };

  bool shuffle = false;
  int64_t seed = 0;
  int64_t epochs = 0;  // finished
  // A run that an earlier release began takes a folder's files in byte order of name, to its end.
  bool byte_order = false;
  std::vector<Source> sources;
  // The run failed on the batch after this place, in its first epoch. What it had not taken may
  // change, and the result is still that of a run on the changed data.
  bool mendable = false;
};

class Cursor {
 public:
  // `batch_items` has each source's items a batch.
  Cursor(DataPosition start, std::vector<int64_t> batch_items)
      : position_(std::move(start)), batch_items_(std::move(batch_items)) {}

  [[nodiscard]] const DataPosition& position() const { return position_; }

  [[nodiscard]] int64_t StepsAnEpoch() const;
  [[nodiscard]] int64_t StepsLeftInEpoch() const;  // at least 1

  // How many batches a source gives in that many further steps.
  [[nodiscard]] int64_t BatchesIn(int64_t steps, int source) const;

  void Advance();
  void Rewind();

  // Fails if an earlier run stood at that place in other data.
  [[nodiscard]] absl::Status CheckSameData(const DataPosition& saved) const;

  // Goes to where an earlier run stood, or to the start of that epoch if the data now has another
  // size. Another order is an error.
  absl::Status MoveTo(const DataPosition& saved);

 private:
  [[nodiscard]] int64_t BatchesAnEpoch(int source) const;
  [[nodiscard]] int64_t BatchesLeft(int source) const;
  void EndEpochIfExhausted();

  DataPosition position_;
  std::vector<int64_t> batch_items_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_DATA_CURSOR_H_
