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

const plan::State* FindState(const plan::Program& program, std::string_view name) {
  for (const plan::State* state : *program.states()) {
    if (std::ranges::any_of(*state->names(),
                            [&](const flatbuffers::String* own) { return TextOf(own) == name; }))
      return state;
  }
  return nullptr;
}

int64_t BytesOf(const plan::State& state) {
  return DenseBytes(ByteWidth(state.dtype()), SpanOf(state.shape())).value_or(0);
}

Shard EvenShard(int64_t bytes, int64_t width, RankPlace place) {
  const int64_t units = bytes / width;
  const int64_t run = (units / place.ranks + (units % place.ranks == 0 ? 0 : 1)) * width;
  const auto offset =
      static_cast<int64_t>(std::min<__int128>(bytes, static_cast<__int128>(place.rank) * run));
  return {offset, std::min(run, bytes - offset)};
}

std::vector<uint32_t> BuffersOf(const plan::Command& command) {
  std::vector<uint32_t> all;
  const auto add = [&](std::initializer_list<int64_t> buffers) {
    std::ranges::copy_if(buffers, std::back_inserter(all),
                         [](int64_t buffer) { return buffer >= 0; });
  };
  if (const auto* c = command.action_as_Free()) add({c->buffer()});
  if (const auto* c = command.action_as_ReadSize()) add({c->buffer()});
  if (const auto* c = command.action_as_Guard()) add({c->buffer()});
  if (const auto* c = command.action_as_While()) add({c->buffer()});
  if (const auto* c = command.action_as_Branch()) add({c->buffer()});
  if (const auto* c = command.action_as_Scan()) {
    for (const auto* slices : {c->reads(), c->writes()}) {
      for (const plan::Slice* slice : *slices) add({slice->stack(), slice->buffer()});
    }
  }
  if (const auto* c = command.action_as_Launch())
    all.assign(c->buffers()->begin(), c->buffers()->end());
  if (const auto* c = command.action_as_MatMul())
    add({c->a()->buffer(), c->b()->buffer(), c->bias(), c->addend(), c->auxiliary(), c->out()});
  if (const auto* c = command.action_as_Convolution()) add({c->input(), c->filter(), c->output()});
  if (const auto* c = command.action_as_Copy()) add({c->from(), c->to()});
  if (const auto* c = command.action_as_AllGather()) add({c->from(), c->to()});
  if (const auto* c = command.action_as_ReduceScatter()) add({c->from(), c->to()});
  if (const auto* c = command.action_as_Halo()) add({c->from(), c->to()});
  if (const auto* c = command.action_as_AllToAll()) add({c->from(), c->to()});
  if (const auto* c = command.action_as_Send()) add({c->buffer()});
  if (const auto* c = command.action_as_Receive()) add({c->buffer()});
  if (const auto* c = command.action_as_Assign()) add({c->cost(), c->count(), c->out()});
  if (const auto* c = command.action_as_AllReduce()) {
    for (const plan::Reduced* part : *c->parts()) add({part->buffer()});
  }
  if (const auto* c = command.action_as_Attention()) {
    add({c->query()->buffer(), c->key()->buffer(), c->value()->buffer(), c->bias(), c->out(),
         c->statistics(), c->spans(), c->query_segments(), c->key_segments(), c->streams()});
    for (const uint32_t buffer : SpanOf(c->gradients())) add({buffer});
  }
  if (const auto* c = command.action_as_Routine()) {
    for (const auto* buffers : {c->operands(), c->results()})
      all.insert(all.end(), buffers->begin(), buffers->end());
  }
  return all;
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
