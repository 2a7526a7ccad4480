#include "runtime/plan/plan_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/stages.h"
#include "runtime/plan/verify.h"
#include "runtime/plan/version.h"

namespace lockstep::runtime {
namespace {

using Bytes = std::span<const std::byte>;

// The first byte is not text, so no source file is taken for a plan.
constexpr std::array<char, 8> kMagic = {'\x89', 'L', 'K', 'P', 'L', 'A', 'N', '\n'};
constexpr uint64_t kFormatVersion = 3;
// Version 3 added only the mesh, so earlier runtimes can still run a plan that has none.
constexpr uint64_t kVersionWithoutMesh = 2;
constexpr size_t kAlignment = 64;

struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t version = kFormatVersion;
  uint64_t program_bytes = 0;
  uint64_t program_checksum = 0;
  uint64_t weights_bytes = 0;
  uint64_t weights_checksum = 0;
  uint64_t unused = 0;
  uint64_t checksum = 0;
};
static_assert(sizeof(Header) == kAlignment);

uint64_t ChecksumOf(const Header& header) {
  return XXH3_64bits(&header, offsetof(Header, checksum));
}

// A section being written: pieces that each start at a multiple of kAlignment.
class Section {
 public:
  void Add(Bytes bytes) {
    static constexpr std::array<std::byte, kAlignment> kZeros{};
    for (const Bytes piece : {bytes, Bytes(kZeros).first(-bytes.size() % kAlignment)}) {
      pieces_.push_back(piece);
      checksum_.Add(piece);
      size_ += piece.size();
    }
  }

  absl::Status WriteTo(AtomicFile& file) const {
    for (const Bytes piece : pieces_) LOCKSTEP_RETURN_IF_ERROR(file.Append(piece));
    return absl::OkStatus();
  }

  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] uint64_t checksum() const { return checksum_.value(); }

 private:
  Checksum checksum_;
  std::vector<Bytes> pieces_;
  uint64_t size_ = 0;
};

template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return absl::DataLossError(
      absl::StrCat("the plan is damaged: ", parts..., "; copy or compile it again"));
}

absl::StatusOr<Header> ReadHeader(Bytes file) {
  if (file.empty()) return Invalid("this is not a Lockstep plan: the file is empty");
  if (!StartsLikePlan(file)) {
    return Invalid("this is not a Lockstep plan; `lockstep compile MODEL.pt2 -o MODEL.plan` ",
                   "makes one");
  }
  Header header;
  if (file.size() < sizeof(header)) return Damaged("it is cut short inside its header");
  std::memcpy(&header, file.data(), sizeof(header));
  if (header.checksum != ChecksumOf(header)) return Damaged("its header fails its checksum");
  if (header.version > kFormatVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the plan has format version ", header.version, ", newer than the version ", kFormatVersion,
        " that Lockstep ", kVersion, " reads; upgrade Lockstep, or compile the model again"));
  }
  uint64_t size = 0;
  if (__builtin_add_overflow(header.program_bytes, header.weights_bytes, &size) ||
      __builtin_add_overflow(size, sizeof(header), &size)) {
    return Damaged("its header gives impossible lengths");
  }
  if (file.size() < size) {
    return Damaged("it is cut short, at ", file.size(), " of ", size, " bytes");
  }
  if (file.size() > size) {
    return Damaged("it has extra bytes at its end (", file.size(), " in all, not ", size, ")");
  }
  return header;
}

absl::StatusOr<const plan::Program*> ReadProgram(Bytes bytes, uint64_t weights_bytes) {
  flatbuffers::Verifier::Options options;
  options.max_tables = 1 << 26;  // Each command is two or three tables.
  if (bytes.size() >= options.max_size) return Invalid("its program is larger than 2 GiB");
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
                                 options);
  if (!plan::VerifyProgramBuffer(verifier)) return Invalid("its program is not well formed");
  const plan::Program* program = plan::GetProgram(bytes.data());
  LOCKSTEP_RETURN_IF_ERROR(VerifyProgram(*program, static_cast<int64_t>(weights_bytes)));
  return program;
}

}  // namespace

absl::Status WritePlan(const std::filesystem::path& path, plan::ProgramT program,
                       std::span<const Bytes> initial_values) {
  if (initial_values.size() != program.states.size()) {
    return absl::InternalError("a plan needs one initial value for each state");
  }
  Section weights;
  for (size_t i = 0; i < initial_values.size(); ++i) {
    plan::StateT& state = *program.states[i];
    const Bytes value = initial_values[i];
    state.offset = value.empty() ? -1 : static_cast<int64_t>(weights.size());
    if (value.empty()) continue;
    if (DenseBytes(ByteWidth(state.dtype), state.shape) != std::ssize(value)) {
      return absl::InternalError(absl::StrCat("the value of state ", i, " does not fit its shape"));
    }
    weights.Add(value);
  }

  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(plan::Program::Pack(builder, &program));
  const Bytes packed = std::as_bytes(std::span(builder.GetBufferPointer(), builder.GetSize()));
  const absl::StatusOr<const plan::Program*> verified = ReadProgram(packed, weights.size());
  if (!verified.ok()) {
    return absl::InternalError(
        absl::StrCat("the plan would be invalid: ", verified.status().message()));
  }
  Section code;
  code.Add(packed);

  Header header{.version = HasMesh(**verified) ? kFormatVersion : kVersionWithoutMesh,
                .program_bytes = code.size(),
                .program_checksum = code.checksum(),
                .weights_bytes = weights.size(),
                .weights_checksum = weights.checksum()};
  header.checksum = ChecksumOf(header);
  LOCKSTEP_ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(path));
  LOCKSTEP_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(&header, 1))));
  LOCKSTEP_RETURN_IF_ERROR(code.WriteTo(file));
  LOCKSTEP_RETURN_IF_ERROR(weights.WriteTo(file));
  return file.Commit();
}

// Allows one wrong byte, so that damage to the magic is reported as damage.
bool StartsLikePlan(Bytes file) {
  const std::string_view start = AsText(file).substr(0, kMagic.size());
  size_t wrong = 0;
  for (size_t i = 0; i < start.size(); ++i) wrong += start[i] != kMagic[i] ? 1 : 0;
  return !start.empty() && wrong <= (start.size() == kMagic.size() ? 1 : 0);
}

bool LooksLikePlan(const std::filesystem::path& path) {
  const absl::StatusOr<MappedFile> file = MappedFile::Open(path);
  return file.ok() && StartsLikePlan(file->bytes());
}

absl::StatusOr<Plan> Plan::Load(const std::filesystem::path& path) {
  LOCKSTEP_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  const absl::StatusOr<Header> header = ReadHeader(file.bytes());
  if (!header.ok()) return WithContext(path.string(), header.status());

  Plan plan(std::move(file));
  const Bytes packed = plan.file_.bytes().subspan(sizeof(Header), header->program_bytes);
  plan.packed_.assign(packed.begin(), packed.end());
  plan.file_.Evict(packed);
  plan.weights_ = plan.file_.bytes().last(header->weights_bytes);
  plan.checksum_ = header->checksum;
  plan.weights_checksum_ = header->weights_checksum;
  if (HashOf(plan.packed_) != header->program_checksum) {
    return WithContext(path.string(), Damaged("its program fails its checksum"));
  }
  if (plan.file_.HashAndEvict(plan.weights_) != header->weights_checksum) {
    return WithContext(path.string(), Damaged("its weights fail their checksum"));
  }
  const auto program = ReadProgram(plan.packed_, plan.weights_.size());
  if (!program.ok()) return WithContext(path.string() + ": the plan is invalid", program.status());
  plan.program_ = *program;
  return plan;
}

absl::Status Plan::CheckInitialValues() const {
  absl::Status status = file_.CheckUnchanged();
  if (status.ok() || file_.faulted()) return status;
  // It may only have been touched.
  return file_.HashAndEvict(weights_) == weights_checksum_ ? absl::OkStatus() : status;
}

std::span<const std::byte> Plan::InitialValue(const plan::State& state) const {
  if (state.offset() < 0) return {};
  return weights_.subspan(state.offset(), BytesOf(state));
}

}  // namespace lockstep::runtime
