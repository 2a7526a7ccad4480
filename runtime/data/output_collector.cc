#include "runtime/data/output_collector.h"

#include <algorithm>
#include <span>

#include "runtime/base/status.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {

// Writes one output. A stacked output is taken as one whose pieces have a first axis of extent 1.
class OutputCollector::Joiner {
 public:
  Joiner(const plan::Output& output, std::vector<Piece> pieces)
      : dtype_(output.dtype()),
        axis_(std::max(0, output.batch_axis())),
        pieces_(std::move(pieces)) {
    shape_.resize(output.shape()->size() + (output.batch_axis() < 0 ? 1 : 0));
    for (Piece& piece : pieces_) {
      true_shapes_.insert(true_shapes_.end(), piece.shape.begin(), piece.shape.end());
      if (output.batch_axis() < 0) piece.shape.insert(piece.shape.begin(), 1);
      for (size_t axis = 0; axis < shape_.size(); ++axis) {
        const int64_t extent = piece.shape[axis];
        shape_[axis] = axis == axis_ ? shape_[axis] + extent : std::max(shape_[axis], extent);
        padded_ = padded_ || (axis != axis_ && extent != pieces_[0].shape[axis]);
      }
    }
  }

  [[nodiscard]] const std::vector<int64_t>& shape() const { return shape_; }
  [[nodiscard]] bool padded() const { return padded_; }
  [[nodiscard]] std::span<const int64_t> true_shapes() const { return true_shapes_; }

  absl::Status Write(const MappedFile& waiting, SafetensorsWriter& writer) const {
    std::vector<int64_t> index(axis_);
    const int64_t outer = CutAtAxis(dtype_, shape_, axis_).outer;
    for (int64_t i = 0; i < outer; ++i) {
      for (const Piece& piece : pieces_) {
        LOCKSTEP_RETURN_IF_ERROR(WriteSlab(piece, index, waiting, writer));
      }
      for (size_t axis = axis_; axis-- > 0;) {
        if (++index[axis] < shape_[axis]) break;
        index[axis] = 0;
      }
    }
    return absl::OkStatus();
  }

 private:
  [[nodiscard]] int64_t InnerBytes(std::span<const int64_t> shape, size_t axis) const {
    return CutAtAxis(dtype_, shape, axis).inner_bytes;
  }

  // Writes piece[index...], where `index` covers the axes before the joined one.
  absl::Status WriteSlab(const Piece& piece, std::span<const int64_t> index,
                         const MappedFile& waiting, SafetensorsWriter& writer) const {
    int64_t offset = piece.offset;
    for (size_t axis = 0; axis < axis_; ++axis) {
      if (index[axis] >= piece.shape[axis]) {
        return writer.AppendZeros(piece.shape[axis_] * InnerBytes(shape_, axis_));
      }
      offset += index[axis] * InnerBytes(piece.shape, axis);
    }
    const auto slab =
        waiting.bytes().subspan(offset, piece.shape[axis_] * InnerBytes(piece.shape, axis_));
    LOCKSTEP_RETURN_IF_ERROR(WritePadded(slab, piece.shape, axis_, writer));
    if (axis_ == 0) waiting.Evict(slab);
    return absl::OkStatus();
  }

  // Writes `bytes`, whose shape is shape[axis...], padding every axis after the first.
  absl::Status WritePadded(std::span<const std::byte> bytes, std::span<const int64_t> shape,
                           size_t axis, SafetensorsWriter& writer) const {
    if (std::ranges::equal(shape.subspan(axis + 1), std::span(shape_).subspan(axis + 1))) {
      return writer.Append(bytes);
    }
    const int64_t stride = InnerBytes(shape, axis);
    const int64_t padding = (shape_[axis + 1] - shape[axis + 1]) * InnerBytes(shape_, axis + 1);
    for (int64_t i = 0; i < shape[axis]; ++i) {
      LOCKSTEP_RETURN_IF_ERROR(
          WritePadded(bytes.subspan(i * stride, stride), shape, axis + 1, writer));
      LOCKSTEP_RETURN_IF_ERROR(writer.AppendZeros(padding));
    }
    return absl::OkStatus();
  }

  plan::DType dtype_;
  size_t axis_;
  std::vector<Piece> pieces_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> true_shapes_;
  bool padded_ = false;
};

absl::StatusOr<OutputCollector> OutputCollector::Create(const plan::Program& program,
                                                        std::filesystem::path path) {
  LOCKSTEP_ASSIGN_OR_RETURN(Descriptor waiting, CreateScratchFile(path.parent_path()));
  return OutputCollector(program, std::move(path), std::move(waiting));
}

absl::Status OutputCollector::Add(uint32_t output, const TensorView& value) {
  LOCKSTEP_RETURN_IF_ERROR(waiting_.Write(value.bytes, path_));
  pieces_[output].push_back({value.shape, waiting_bytes_});
  waiting_bytes_ += std::ssize(value.bytes);
  return absl::OkStatus();
}

absl::Status OutputCollector::Finish() {
  // An entry's tag is twice its output's number, plus 1 for the true shapes.
  std::vector<SafetensorsWriter::Entry> entries;
  std::vector<Joiner> joiners;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const plan::Output& output = *program_->outputs()->Get(i);
    const std::string name = output.name()->str();
    const int64_t batches = std::ssize(pieces_[i]);
    const Joiner& joiner = joiners.emplace_back(output, std::move(pieces_[i]));
    entries.push_back({name, output.dtype(), joiner.shape(), 2 * i});
    if (joiner.padded()) {
      entries.push_back(
          {name + ".shapes", plan::DType::I64, {batches, output.shape()->size()}, 2 * i + 1});
    }
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const MappedFile waiting, MappedFile::Map(waiting_, path_));
  LOCKSTEP_ASSIGN_OR_RETURN(auto writer, SafetensorsWriter::Create(path_, std::move(entries)));
  for (const SafetensorsWriter::Entry& entry : writer.entries()) {
    const Joiner& joiner = joiners[entry.tag / 2];
    LOCKSTEP_RETURN_IF_ERROR(entry.tag % 2 == 0
                                 ? joiner.Write(waiting, writer)
                                 : writer.Append(std::as_bytes(joiner.true_shapes())));
  }
  return writer.Commit();
}

}  // namespace lockstep::runtime
