#include "runtime/io/npz.h"

#include <zip.h>

#include <algorithm>
#include <memory>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {
namespace {

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using Member = std::unique_ptr<zip_file_t, decltype(&zip_fclose)>;

// Deflate cannot do better, so a member that claims more is damaged.
constexpr uint64_t kMaxCompressionRatio = 1032;

// The archive as libzip reads it. libzip does not say where a member's bytes lie, but it reads
// them through this cursor, which therefore shows it.
struct Cursor {
  std::span<const std::byte> file;
  uint64_t position = 0;
};

zip_int64_t ServeArchive(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
  Cursor& cursor = *static_cast<Cursor*>(state);
  switch (command) {
    case ZIP_SOURCE_SUPPORTS:
      return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_OPEN:
      cursor.position = 0;
      return 0;
    case ZIP_SOURCE_READ: {
      const uint64_t count = std::min(length, cursor.file.size() - cursor.position);
      std::copy_n(cursor.file.data() + cursor.position, count, static_cast<std::byte*>(data));
      cursor.position += count;
      return static_cast<zip_int64_t>(count);
    }
    case ZIP_SOURCE_SEEK: {
      const zip_int64_t position = zip_source_seek_compute_offset(
          cursor.position, cursor.file.size(), data, length, nullptr);
      if (position < 0) return -1;
      cursor.position = position;
      return 0;
    }
    case ZIP_SOURCE_TELL:
      return static_cast<zip_int64_t>(cursor.position);
    case ZIP_SOURCE_STAT: {
      auto* facts = static_cast<zip_stat_t*>(data);
      facts->size = cursor.file.size();
      facts->valid |= ZIP_STAT_SIZE;
      return sizeof(zip_stat_t);
    }
    case ZIP_SOURCE_ERROR: {
      zip_error_t error;
      zip_error_init_with_code(&error, ZIP_ER_INCONS);
      return zip_error_to_data(&error, data, length);
    }
    case ZIP_SOURCE_CLOSE:
    case ZIP_SOURCE_FREE:
      return 0;
    default:
      return -1;
  }
}

absl::StatusOr<Archive> OpenArchive(Cursor& cursor) {
  zip_source_t* source = zip_source_function_create(ServeArchive, &cursor, nullptr);
  if (source == nullptr) return absl::ResourceExhaustedError("out of memory");
  Archive archive(zip_open_from_source(source, ZIP_RDONLY, nullptr), zip_discard);
  if (archive == nullptr) {
    zip_source_free(source);
    return Invalid("the archive is cut short or damaged");
  }
  return archive;
}

absl::Status Damaged(zip_file_t* member) {
  return Invalid("it is damaged (", zip_file_strerror(member), ")");
}

// libzip compares the checksum when it reaches the end.
absl::Status CheckToEnd(zip_file_t* member) {
  std::vector<std::byte> chunk(size_t{64} << 10);
  zip_int64_t count = 1;
  while (count > 0) count = zip_fread(member, chunk.data(), chunk.size());
  return count < 0 ? Damaged(member) : absl::OkStatus();
}

absl::Status AddStored(const std::string& name, zip_file_t* member, uint64_t size,
                       const Cursor& cursor, TensorSet& set) {
  std::byte first{};
  if (zip_fread(member, &first, 1) != 1) return Damaged(member);
  const std::span<const std::byte> rest = cursor.file.subspan(cursor.position - 1);
  if (size > rest.size()) return Invalid("the file is cut short before its end");
  LOCKSTEP_RETURN_IF_ERROR(CheckToEnd(member));
  return AddNpyArray(name, rest.first(size), set);
}

absl::Status AddCompressed(const std::string& name, zip_file_t* member, uint64_t size,
                           TensorSet& set) {
  // Asking for a byte too many makes libzip reach the end, where it compares the checksum.
  std::vector<std::byte> npy(size + 1);
  uint64_t filled = 0;
  while (filled <= size) {
    const zip_int64_t count = zip_fread(member, npy.data() + filled, npy.size() - filled);
    if (count < 0) return Damaged(member);
    if (count == 0) break;
    filled += count;
  }
  if (filled != size) return Invalid("it is damaged (its length is not the recorded one)");
  const size_t copies = set.storage.size();
  LOCKSTEP_RETURN_IF_ERROR(AddNpyArray(name, std::span(npy).first(size), set));
  if (set.storage.size() == copies) set.storage.push_back(std::move(npy));
  return absl::OkStatus();
}

absl::Status AddMember(const std::string& name, zip_t* archive, const zip_stat_t& facts,
                       const Cursor& cursor, TensorSet& set) {
  if (facts.comp_size > cursor.file.size() || facts.size / kMaxCompressionRatio > facts.comp_size) {
    return Invalid("it is damaged (its recorded length is impossible)");
  }
  const Member member(zip_fopen_index(archive, facts.index, 0), zip_fclose);
  if (member == nullptr) return Invalid("it cannot be read (", zip_strerror(archive), ")");
  return facts.comp_method == ZIP_CM_STORE ? AddStored(name, member.get(), facts.size, cursor, set)
                                           : AddCompressed(name, member.get(), facts.size, set);
}

}  // namespace

bool LooksLikeZip(std::span<const std::byte> file) {
  return AsText(file).starts_with("PK\x03\x04") || AsText(file).starts_with("PK\x05\x06");
}

absl::StatusOr<TensorSet> ReadNpz(std::span<const std::byte> file, NameFilter used) {
  Cursor cursor{file};
  LOCKSTEP_ASSIGN_OR_RETURN(const Archive archive, OpenArchive(cursor));
  TensorSet set;
  std::string other;  // the first member that is no array
  const zip_int64_t members = zip_get_num_entries(archive.get(), 0);
  for (zip_int64_t index = 0; index < members; ++index) {
    zip_stat_t facts;
    if (zip_stat_index(archive.get(), index, 0, &facts) != 0) {
      return Invalid("the archive is damaged (", zip_strerror(archive.get()), ")");
    }
    std::string name = facts.name;
    if (!name.ends_with(".npy")) {
      if (other.empty()) other = name;
      continue;
    }
    name.erase(name.rfind('.'));
    if (!used(name)) {
      set.tensors[name] = {.shape = {0}};
      continue;
    }
    const absl::Status status = AddMember(name, archive.get(), facts, cursor, set);
    if (!status.ok()) return WithContext("array " + Quoted(name), status);
  }
  if (set.tensors.empty() && !other.empty()) {
    return Invalid("it is a zip archive but not an .npz file, for it holds ", Quoted(other),
                   "; save tensors with safetensors.torch.save_file or numpy.savez");
  }
  return set;
}

}  // namespace lockstep::runtime
