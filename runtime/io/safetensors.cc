#include "runtime/io/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <set>

#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/io/convert.h"
#include "runtime/io/npz.h"
#include "runtime/plan/dtype.h"

// The format: the header's length as a uint64, the header as JSON, then the tensors' bytes. The
// header maps each name to {"dtype", "shape", "data_offsets": [begin, end]}.

namespace lockstep::runtime {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int kMaxHeaderDepth = 8;
constexpr std::string_view kMetadataKey = "__metadata__";

std::string_view CodeOf(plan::DType dtype) {
  return dtype == plan::DType::Bool ? "BOOL" : plan::EnumNameDType(dtype);
}

std::optional<std::vector<int64_t>> ReadCounts(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const Json& item : *list) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0) return std::nullopt;
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

absl::Status AddTensor(const std::string& name, const Json& entry, std::span<const std::byte> data,
                       TensorSet& set) {
  auto shape = ReadCounts(entry, "shape");
  const auto offsets = ReadCounts(entry, "data_offsets");
  const auto code_entry = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || code_entry == entry.end() ||
      !code_entry->is_string()) {
    return Invalid("its entry in the header is malformed");
  }
  if (shape->size() > kMaxAxes) return Invalid("it has more than ", kMaxAxes, " axes");

  const auto& code = code_entry->get_ref<const std::string&>();
  const auto& dtypes = plan::EnumValuesDType();
  const auto* dtype = std::ranges::find(dtypes, code, CodeOf);
  const int64_t unsigned_width = code == "U16" ? 2 : code == "U32" ? 4 : code == "U64" ? 8 : 0;
  if (dtype == std::end(dtypes) && unsigned_width == 0) {
    return Invalid("its element type ", Quoted(code), " is not supported");
  }
  const int64_t begin = offsets->front();
  const int64_t end = offsets->back();
  if (begin > end ||
      DenseBytes(unsigned_width > 0 ? unsigned_width : ByteWidth(*dtype), *shape) != end - begin) {
    return Invalid("its shape ", FormatShape(*shape), " does not match its ", end - begin,
                   " bytes");
  }
  if (std::cmp_greater(end, data.size())) return Invalid("the file is cut short before its end");

  const std::span<const std::byte> bytes = data.subspan(begin, end - begin);
  if (unsigned_width == 0) {
    set.tensors[name] = {*dtype, *std::move(shape), bytes};
    return absl::OkStatus();
  }
  LOCKSTEP_ASSIGN_OR_RETURN(Tensor wide, WidenUnsigned(bytes, unsigned_width, *std::move(shape)));
  set.Keep(name, std::move(wide));
  return absl::OkStatus();
}

absl::StatusOr<TensorSet> ReadSafetensors(std::span<const std::byte> file, NameFilter used) {
  uint64_t header_bytes = 0;
  if (file.size() <= sizeof(header_bytes) || AsText(file)[sizeof(header_bytes)] != '{') {
    return Invalid("it is neither a .safetensors nor an .npz file");
  }
  std::memcpy(&header_bytes, file.data(), sizeof(header_bytes));
  file = file.subspan(sizeof(header_bytes));
  if (header_bytes > kMaxHeaderBytes) return Invalid("its header claims to be over 100 MB long");
  if (header_bytes > file.size()) return Invalid("the file is cut short inside its header");

  TensorSet set;
  absl::Status status;
  std::string name;  // of the entry being parsed
  bool too_deep = false;
  // Each object is dropped as it ends. The parser looks through all that it has kept at the end of
  // every one, which would take quadratic time.
  const auto take_entry = [&](int depth, Json::parse_event_t event, Json& value) {
    using Event = Json::parse_event_t;
    too_deep = too_deep || depth > kMaxHeaderDepth;
    if (too_deep || depth == 0) return !too_deep;
    const bool ends = event == Event::object_end || event == Event::array_end;
    if (depth == 1 && event == Event::key) {
      name = value.get<std::string>();
    } else if (depth == 1 && (ends || event == Event::value) && name != kMetadataKey) {
      if (!used(name)) {
        set.tensors[name] = {.shape = {0}};
      } else if (const absl::Status own = AddTensor(name, value, file.subspan(header_bytes), set);
                 !own.ok()) {
        status.Update(WithContext("tensor " + Quoted(name), own));
      }
    }
    return event != Event::object_end;
  };
  const Json header =
      Json::parse(AsText(file.first(header_bytes)), take_entry, /*allow_exceptions=*/false);
  if (too_deep) return Invalid("its header is nested more than ", kMaxHeaderDepth, " deep");
  if (!header.is_object()) return Invalid("its header is not valid JSON");
  LOCKSTEP_RETURN_IF_ERROR(status);
  return set;
}

}  // namespace

absl::StatusOr<TensorFile> TensorFile::Open(const std::filesystem::path& path) {
  return Open(path, [](const std::string&) { return true; });
}

absl::StatusOr<TensorFile> TensorFile::Open(const std::filesystem::path& path, NameFilter used) {
  LOCKSTEP_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  absl::StatusOr<TensorSet> contents = CatchExceptions([&]() -> absl::StatusOr<TensorSet> {
    const std::string_view start = AsText(file.bytes());
    if (start.empty()) return Invalid("the file is empty");
    if (start.starts_with(kNpyMagic)) {
      return Invalid("a .npy file does not name its array; use numpy.savez(path, name=array)");
    }
    return LooksLikeZip(file.bytes()) ? ReadNpz(file.bytes(), used)
                                      : ReadSafetensors(file.bytes(), used);
  });
  if (!contents.ok()) return WithContext(path.string(), contents.status());
  return TensorFile(std::move(file), *std::move(contents));
}

void SafetensorsWriter::Sort(std::vector<Entry>& entries) {
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Entry& entry) { return ByteWidth(entry.dtype); });
}

absl::StatusOr<std::string> SafetensorsWriter::Header(std::span<const Entry> entries) {
  // transformers refuses weights that do not say whose layout they are in.
  OrderedJson::object_t fields = {{std::string(kMetadataKey), {{"format", "pt"}}}};
  fields.reserve(entries.size() + 1);
  std::set<std::string_view> names = {kMetadataKey};
  int64_t offset = 0;
  for (const Entry& entry : entries) {
    const std::optional<int64_t> bytes = DenseBytes(ByteWidth(entry.dtype), entry.shape);
    if (!bytes || !names.insert(entry.name).second) {
      return Invalid("tensor ", Quoted(entry.name),
                     bytes ? " would appear twice" : " has an impossible shape");
    }
    // The name is known to be new, so no search for it is needed.
    fields.emplace_back(entry.name, OrderedJson{{"dtype", CodeOf(entry.dtype)},
                                                {"shape", entry.shape},
                                                {"data_offsets", {offset, offset + *bytes}}});
    offset += *bytes;
  }
  std::string header = JsonText(std::move(fields));
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t header_bytes = header.size();
  return absl::StrCat(AsText(std::as_bytes(std::span(&header_bytes, 1))), header);
}

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Create(const std::filesystem::path& path,
                                                            std::vector<Entry> entries) {
  Sort(entries);
  const absl::StatusOr<std::string> header = Header(entries);
  if (!header.ok()) return WithContext("cannot write " + path.string(), header.status());
  int64_t bytes = 0;
  for (const Entry& entry : entries) bytes += *DenseBytes(ByteWidth(entry.dtype), entry.shape);
  LOCKSTEP_ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(path));
  LOCKSTEP_RETURN_IF_ERROR(file.Append(AsBytes(*header)));
  return SafetensorsWriter(std::move(file), std::move(entries), bytes);
}

absl::Status SafetensorsWriter::Append(std::span<const std::byte> bytes) {
  bytes_left_ -= std::ssize(bytes);
  return file_.Append(bytes);
}

absl::Status SafetensorsWriter::AppendZeros(int64_t count) {
  static constexpr std::array<std::byte, 4096> kZeros{};
  for (; count > 0; count -= std::ssize(kZeros)) {
    LOCKSTEP_RETURN_IF_ERROR(Append(std::span(kZeros).first(std::min(count, std::ssize(kZeros)))));
  }
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Commit() {
  if (bytes_left_ != 0) return absl::InternalError("the tensors' bytes do not match their shapes");
  return file_.Commit();
}

absl::Status WriteSafetensors(const std::filesystem::path& path, const TensorMap& tensors) {
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor.dtype, tensor.shape});
  LOCKSTEP_ASSIGN_OR_RETURN(auto writer, SafetensorsWriter::Create(path, std::move(entries)));
  for (const SafetensorsWriter::Entry& entry : writer.entries()) {
    LOCKSTEP_RETURN_IF_ERROR(writer.Append(tensors.at(entry.name).bytes));
  }
  return writer.Commit();
}

}  // namespace lockstep::runtime
