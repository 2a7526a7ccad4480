// Matching a batch with a program's inputs. Everything that shapes and types can get wrong is found
// here, on the whole batch, before any rank starts the step.

#ifndef RUNTIME_EXECUTOR_BATCH_H_
#define RUNTIME_EXECUTOR_BATCH_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/executor/sizes.h"
#include "runtime/io/tensor.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// Checks that every input is there with the right number of axes, and that they have equally many
// rows, at least one. Returns that count, which is 1 if no input has a batch axis.
absl::StatusOr<int64_t> CountRows(const plan::Program& program, const TensorMap& tensors);

// Gives each input that is present the element type that the program wants, if that is safe.
// The host converts, so a converted input is in the host's memory wherever it was before.
absl::Status ConvertInputs(const plan::Program& program, TensorSet& batch);

// The rows that one process holds of a batch that none holds whole.
struct BatchPart {
  RowRange own;
  int64_t total = 0;
};

// A batch that the program accepts. It points into the tensors last bound.
class BoundBatch {
 public:
  // The conditions on sizes are checked for one replica of the `mesh`, with all the rows.
  explicit BoundBatch(const plan::Program& program, const MeshShape& mesh = {});

  // Tensors that are not inputs are ignored. With `part`, they hold only those rows, perhaps none.
  absl::Status Bind(const TensorMap& tensors, const std::optional<BatchPart>& part = std::nullopt);

  [[nodiscard]] const plan::Program& program() const { return program_; }
  [[nodiscard]] int64_t rows() const { return rows_; }            // of the whole batch
  [[nodiscard]] int64_t first_row() const { return first_row_; }  // that the inputs hold
  [[nodiscard]] const TensorView& input(uint32_t index) const { return *inputs_[index]; }
  // Whether some input is a copy of its own, in another element type.
  [[nodiscard]] bool converted() const { return !converted_.tensors.empty(); }
  [[nodiscard]] const std::vector<int64_t>& symbols() const { return symbols_; }

 private:
  [[nodiscard]] int64_t WholeExtent(const plan::Input& input, const TensorView& tensor,
                                    uint32_t axis) const;
  [[nodiscard]] absl::Status CheckShape(const plan::Input& input, const TensorView& tensor) const;

  const plan::Program& program_;
  std::vector<std::string> names_;
  std::vector<const TensorView*> inputs_;
  std::vector<int64_t> symbols_;
  int64_t rows_ = 0;
  int64_t first_row_ = 0;
  Sizes sizes_;
  TensorSet converted_;
};

// Whether a batch was refused for its size on an axis that the plan fixes. Each front end has its
// own remedy for that.
bool IsFixedAxisError(const absl::Status& status);

}  // namespace lockstep::runtime

#endif  // RUNTIME_EXECUTOR_BATCH_H_
