#include "runtime/plan/access.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {

std::vector<std::string> TextsOf(const Strings* texts) {
  std::vector<std::string> result;
  if (texts == nullptr) return result;
  for (const flatbuffers::String* text : *texts) result.push_back(text->str());
  return result;
}

int64_t BytesOf(const plan::State& state) {
  return DenseBytes(ByteWidth(state.dtype()), SpanOf(state.shape())).value_or(0);
}

Shard ShardOf(const plan::State& state, RankPlace place) {
  const int64_t bytes = BytesOf(state);
  if (!state.sharded()) return {0, bytes};
  const int64_t width = ByteWidth(state.dtype());
  const int64_t run = (bytes / width + place.ranks - 1) / place.ranks * width;
  const int64_t offset = std::min(bytes, place.rank * run);
  return {offset, std::min(run, bytes - offset)};
}

bool IsScalar(const plan::Program& program, const plan::Output& output) {
  return output.batch_axis() < 0 &&
         std::all_of(
             output.shape()->begin(), output.shape()->end(),
             [&](const auto* extent) {
               const plan::SizeNode& node = *program.sizes()->Get(extent->size());
               return node.op() == plan::SizeOp::Constant && node.a() == 1;
             });
}

std::string FormatExtents(const Extents& shape) {
  std::string text = "[";
  for (uint32_t axis = 0; axis < shape.size(); ++axis) {
    absl::StrAppend(&text, axis > 0 ? ", " : "", TextOf(shape.Get(axis)->text()));
  }
  return text + "]";
}

std::string FormatLine(const plan::Source* source) {
  if (source == nullptr || TextOf(source->file()).empty()) return "";
  std::string text = source->file()->str();
  if (source->line() > 0) absl::StrAppend(&text, ":", source->line());
  return text;
}

std::string AtSource(const plan::Source* source, std::string_view message,
                     std::string_view detail) {
  std::string text = FormatLine(source);
  absl::StrAppend(&text, text.empty() ? "" : ": ", message);
  std::string remark(detail);
  if (source != nullptr && !TextOf(source->module_()).empty()) {
    absl::StrAppend(&remark, remark.empty() ? "" : ", ", "in module ",
                    Quoted(TextOf(source->module_())));
  }
  if (!remark.empty()) absl::StrAppend(&text, " (", remark, ")");
  return text;
}

}  // namespace lockstep::runtime
