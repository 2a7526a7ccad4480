#include "runtime/data/dataset.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "absl/strings/ascii.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/data/shuffle.h"
#include "runtime/executor/batch.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

// Files stay open from epoch to epoch up to this total. Opening one matters only beside a very
// short step, and those have small batches.
constexpr int64_t kKeptBytes = int64_t{16} << 20;
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kEntryBytes = 128;  // about what it takes to list a tensor

// Takes the page faults now, so that the step does not.
void Touch(std::span<const std::byte> bytes) {
  const volatile std::byte* data = bytes.data();
  for (size_t i = 0; i < bytes.size(); i += kPageBytes) static_cast<void>(std::byte{data[i]});
}

absl::StatusOr<TensorFile> OpenInputs(const fs::path& path, const plan::Program& program) {
  return TensorFile::Open(path, [&](const std::string& name) {
    return std::ranges::any_of(*program.inputs(), [&](const plan::Input* input) {
      return input->name()->string_view() == name;
    });
  });
}

bool IsBatchFile(const fs::path& file) {
  const std::string extension = absl::AsciiStrToLower(file.extension().string());
  return (extension == ".safetensors" || extension == ".npz") &&
         !file.filename().string().starts_with('.');
}

// Sorts as the name would if all its numbers were padded to one length. In place of the zeros, each
// gets one digit and then its count of digits, which fits in a byte as a name's length does.
std::string NaturalKey(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789";
  std::string key;
  while (!name.empty()) {
    std::string_view number = name.substr(0, name.find_first_not_of(kDigits));
    if (number.empty()) key += name[0];
    name.remove_prefix(std::max<size_t>(number.size(), 1));
    if (number.empty()) continue;
    number.remove_prefix(std::min(number.find_first_not_of('0'), number.size()));
    key += {'0', static_cast<char>(number.size())};
    key += number;
  }
  return key;
}

void SortNaturally(std::vector<fs::path>& paths) {
  std::vector<std::pair<std::string, fs::path>> keyed;
  keyed.reserve(paths.size());
  for (const fs::path& path : paths) keyed.emplace_back(NaturalKey(path.filename().string()), path);
  std::ranges::sort(keyed);
  std::ranges::copy(keyed | std::views::values, paths.begin());
}

class Folder final : public Dataset {
 public:
  Folder(const plan::Program& program, const DataOptions& options, std::vector<fs::path> paths,
         std::vector<std::string> unread)
      : Dataset(program, options, std::ssize(paths), 1),
        paths_(std::move(paths)),
        unread_(std::move(unread)),
        kept_(paths_.size()) {}

  [[nodiscard]] std::vector<std::string> UnreadNames() const override { return unread_; }

  void UseByteOrder() override {
    byte_order_.resize(paths_.size());
    std::iota(byte_order_.begin(), byte_order_.end(), 0);
    std::ranges::sort(byte_order_, [&](int64_t a, int64_t b) { return paths_[a] < paths_[b]; });
  }

  [[nodiscard]] bool is_folder() const override { return true; }
  [[nodiscard]] std::span<const fs::path> files() const override { return paths_; }

 private:
  absl::StatusOr<Batch> ReadFrom(int64_t first) override {
    const int64_t item = byte_order_.empty() ? ItemAt(first) : byte_order_[ItemAt(first)];
    Batch batch{{}, kept_[item], paths_[item].string()};
    if (batch.file == nullptr) {
      LOCKSTEP_ASSIGN_OR_RETURN(TensorFile file, OpenInputs(paths_[item], program_));
      batch.file = std::make_shared<const TensorFile>(std::move(file));
      int64_t bytes = kPageBytes;
      for (const auto& [name, tensor] : batch.file->tensors()) {
        Touch(tensor.bytes);
        bytes += std::ssize(tensor.bytes) + kEntryBytes;
      }
      if (kept_bytes_ + bytes <= kKeptBytes) {
        kept_bytes_ += bytes;
        kept_[item] = batch.file;
      }
    }
    batch.contents.tensors = batch.file->tensors();
    return batch;
  }

  const std::vector<fs::path> paths_;
  const std::vector<std::string> unread_;
  std::vector<int64_t> byte_order_;  // empty unless it is in use
  std::vector<std::shared_ptr<const TensorFile>> kept_;
  int64_t kept_bytes_ = 0;
};

class WholeArrays final : public Dataset {
 public:
  WholeArrays(const plan::Program& program, const DataOptions& options, fs::path path,
              TensorFile file, int64_t rows, int64_t batch_size)
      : Dataset(program, options, rows, batch_size),
        path_(std::move(path)),
        file_(std::make_shared<const TensorFile>(std::move(file))) {}

  [[nodiscard]] bool is_folder() const override { return false; }
  [[nodiscard]] const TensorFile* arrays() const override { return file_.get(); }

 private:
  absl::StatusOr<Batch> ReadFrom(int64_t first) override {
    const int64_t count = std::min(items_a_batch(), items() - first);
    Batch batch{{}, file_, {}};
    batch.origin =
        options_.shuffle
            ? absl::StrCat(path_.string(), ", shuffled batch ", first / items_a_batch() + 1)
            : absl::StrCat(path_.string(), ", rows ", first, " to ", first + count - 1);
    for (const plan::Input* input : *program_.inputs()) {
      const std::string name = input->name()->str();
      const TensorView& whole = file_->tensors().at(name);
      if (input->batch_axis() < 0) {
        batch.contents.tensors[name] = whole;
      } else {
        batch.contents.Keep(name, Gather(whole, input->batch_axis(), first, count));
      }
    }
    return batch;
  }

  [[nodiscard]] Tensor Gather(const TensorView& whole, size_t axis, int64_t first,
                              int64_t count) const {
    Tensor rows{whole.dtype, whole.shape, {}};
    rows.shape[axis] = count;
    if (whole.bytes.empty()) return rows;
    const AxisCut cut = CutAtAxis(whole.dtype, whole.shape, axis);
    rows.bytes.resize(cut.outer * count * cut.inner_bytes);
    std::byte* to = rows.bytes.data();
    for (int64_t outer = 0; outer < cut.outer; ++outer) {
      for (int64_t position = first; position < first + count; ++position) {
        const int64_t row = outer * cut.extent + ItemAt(position);
        to = std::copy_n(whole.bytes.data() + row * cut.inner_bytes, cut.inner_bytes, to);
      }
    }
    return rows;
  }

  const fs::path path_;
  const std::shared_ptr<const TensorFile> file_;
};

absl::StatusOr<std::unique_ptr<Dataset>> OpenFolder(const fs::path& path,
                                                    const plan::Program& program,
                                                    const DataOptions& options) {
  if (options.batch_size) {
    return Invalid(path.string(), " is a folder, in which each file is one batch; leave out ",
                   options.batch_size_flag, ", or give one file of whole arrays");
  }
  LOCKSTEP_ASSIGN_OR_RETURN(std::vector<fs::path> paths, ListFolder(path));
  std::vector<std::string> unread;
  for (const fs::path& file : paths) {
    if (!IsBatchFile(file)) unread.push_back(file.filename().string());
  }
  std::erase_if(paths, std::not_fn(IsBatchFile));
  if (paths.empty()) {
    return Invalid(path.string(), " holds no .safetensors or .npz files",
                   unread.empty() ? "" : ", only " + QuotedList(unread));
  }
  SortNaturally(paths);
  return std::make_unique<Folder>(program, options, std::move(paths), std::move(unread));
}

absl::StatusOr<std::unique_ptr<Dataset>> OpenWholeArrays(const fs::path& path,
                                                         const plan::Program& program,
                                                         const DataOptions& options) {
  LOCKSTEP_ASSIGN_OR_RETURN(TensorFile file, OpenInputs(path, program));
  const absl::StatusOr<int64_t> rows = CountRows(program, file.tensors());
  if (!rows.ok()) return WithContext(path.string(), rows.status());
  if (!options.batch_size && *rows > 1) {
    return Invalid(path.string(), " holds whole arrays of ", CountOf(*rows, "row"),
                   "; say how many make a batch with ", options.batch_size_flag);
  }
  const int64_t batch_size = options.batch_size.value_or(1);
  if (batch_size < 1) return Invalid("the batch size must be at least 1");
  return std::make_unique<WholeArrays>(program, options, path, std::move(file), *rows, batch_size);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Dataset>> Dataset::Open(const fs::path& path,
                                                       const plan::Program& program,
                                                       const DataOptions& options) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? OpenFolder(path, program, options)
                                         : OpenWholeArrays(path, program, options);
}

absl::StatusOr<Batch> Dataset::Read(int64_t number) {
  return CatchExceptions([&]() -> absl::StatusOr<Batch> {
    const auto batches = [&](int64_t items) {
      return items == 0 ? 0 : (items - 1) / items_a_batch_ + 1;
    };
    const int64_t later = number - batches(items_ - start_item_);  // than the first epoch
    const int64_t epoch = start_epoch_ + (later < 0 ? 0 : 1 + later / batches(items_));
    const int64_t first = later < 0 ? start_item_ + number * items_a_batch_
                                    : later % batches(items_) * items_a_batch_;
    if (options_.shuffle && epoch != ordered_epoch_) {
      order_ = Permutation(items_, options_.seed, epoch);
      ordered_epoch_ = epoch;
    }
    LOCKSTEP_ASSIGN_OR_RETURN(Batch batch, ReadFrom(first));
    LOCKSTEP_RETURN_IF_ERROR(WithContext(batch.origin, ConvertInputs(program_, batch.contents)));
    return batch;
  });
}

}  // namespace lockstep::runtime
