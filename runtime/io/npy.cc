#include "runtime/io/npy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/io/convert.h"
#include "runtime/io/files.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

using plan::DType;

struct ElementType {
  std::string_view code;
  DType dtype;  // of the same width
  bool widen = false;
};

constexpr std::array<ElementType, 12> kElementTypes = {{
    {"f2", DType::F16},
    {"f4", DType::F32},
    {"f8", DType::F64},
    {"i1", DType::I8},
    {"i2", DType::I16},
    {"i4", DType::I32},
    {"i8", DType::I64},
    {"b1", DType::Bool},
    {"u1", DType::U8},
    {"u2", DType::I16, true},
    {"u4", DType::I32, true},
    {"u8", DType::I64, true},
}};

struct Header {
  ElementType type;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

// What follows `'key':` in the dict, or nothing.
std::string_view ValueOf(std::string_view dict, std::string_view key) {
  const std::string label = absl::StrCat("'", key, "':");
  const size_t at = dict.find(label);
  if (at == std::string_view::npos) return {};
  return absl::StripLeadingAsciiWhitespace(dict.substr(at + label.size()));
}

// The inside of a `value` that starts with `open`.
std::optional<std::string_view> Enclosed(std::string_view value, char open, char close) {
  const size_t end = value.find(close, 1);
  if (!value.starts_with(open) || end == std::string_view::npos) return std::nullopt;
  return value.substr(1, end - 1);
}

absl::StatusOr<Header> ParseHeader(std::string_view dict) {
  if (ValueOf(dict, "descr").starts_with('[')) {
    return Invalid("it is a structured array; save each field as an array of its own");
  }
  const auto descr = Enclosed(ValueOf(dict, "descr"), '\'', '\'');
  const auto shape = Enclosed(ValueOf(dict, "shape"), '(', ')');
  const std::string_view order = ValueOf(dict, "fortran_order");
  if (!descr || descr->size() < 2 || !shape ||
      !(order.starts_with("True") || order.starts_with("False"))) {
    return Invalid("its header is malformed");
  }
  if ((*descr)[1] == 'O') {
    return Invalid("it holds pickled Python objects, which are never loaded; ",
                   "save a rectangular array of numbers");
  }
  const auto* type = std::ranges::find(kElementTypes, descr->substr(1), &ElementType::code);
  if (type == kElementTypes.end()) {
    return Invalid("its element type ", Quoted(*descr), " is not supported; save only numbers");
  }
  Header header{*type, descr->front() == '>', order.starts_with("True"), {}};
  for (const std::string_view item : absl::StrSplit(*shape, ',', absl::SkipWhitespace())) {
    if (header.shape.size() == kMaxAxes) return Invalid("it has more than ", kMaxAxes, " axes");
    if (!absl::SimpleAtoi(item, &header.shape.emplace_back())) {
      return Invalid("its shape is malformed");
    }
  }
  return header;
}

// Copies the elements into row-major order and little-endian bytes.
std::vector<std::byte> Normalize(const Header& header, std::span<const std::byte> data) {
  const int64_t width = ByteWidth(header.type.dtype);
  const size_t axes = header.shape.size();
  std::vector<int64_t> strides(axes);
  int64_t stride = width;
  for (size_t i = 0; i < axes; ++i) {
    const size_t axis = header.fortran_order ? i : axes - 1 - i;
    strides[axis] = stride;
    stride *= header.shape[axis];
  }
  std::vector<std::byte> result(data.size());
  std::vector<int64_t> index(axes);
  int64_t from = 0;
  for (auto to = result.begin(); to != result.end(); to += width) {
    std::copy_n(data.begin() + from, width, to);
    if (header.big_endian) std::reverse(to, to + width);
    for (size_t axis = axes; axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < header.shape[axis]) break;
      from -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
  return result;
}

}  // namespace

absl::Status AddNpyArray(const std::string& name, std::span<const std::byte> npy, TensorSet& set) {
  // After the magic come two bytes of version, then the dict's length: 2 bytes, or 4 since 2.0.
  constexpr size_t kLengthAt = kNpyMagic.size() + 2;
  if (npy.size() < kLengthAt + 4 || !AsText(npy).starts_with(kNpyMagic)) {
    return Invalid("it is not a NumPy array");
  }
  const size_t length_bytes = npy[kNpyMagic.size()] == std::byte{1} ? 2 : 4;
  uint32_t dict_bytes = 0;
  std::memcpy(&dict_bytes, npy.data() + kLengthAt, length_bytes);
  npy = npy.subspan(kLengthAt + length_bytes);
  if (dict_bytes > npy.size()) return Invalid("it is cut short inside its header");
  LOCKSTEP_ASSIGN_OR_RETURN(const Header header, ParseHeader(AsText(npy.first(dict_bytes))));

  const std::span<const std::byte> data = npy.subspan(dict_bytes);
  const int64_t width = ByteWidth(header.type.dtype);
  if (DenseBytes(width, header.shape) != std::ssize(data)) {
    return Invalid("its shape ", FormatShape(header.shape), " does not match its ", data.size(),
                   " bytes");
  }
  if (!header.big_endian && !header.fortran_order && !header.type.widen) {
    set.tensors[name] = {header.type.dtype, header.shape, data};
    return absl::OkStatus();
  }
  Tensor tensor{header.type.dtype, header.shape, Normalize(header, data)};
  if (header.type.widen) {
    LOCKSTEP_ASSIGN_OR_RETURN(tensor, WidenUnsigned(tensor.bytes, width, header.shape));
  }
  set.Keep(name, std::move(tensor));
  return absl::OkStatus();
}

}  // namespace lockstep::runtime
