#include "compiler/import/lost_backward.h"

#include <set>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Regex.h"

namespace lockstep::pt2 {
namespace {

using llvm::StringRef;
using CallSite = std::pair<std::string, unsigned>;

constexpr int64_t kFloat32 = 7;
constexpr int64_t kFloat64 = 8;

void forEachNode(const Graph& graph, llvm::function_ref<void(const Node&)> visit) {
  for (const Node& node : graph.nodes) {
    visit(node);
    for (const Argument& input : llvm::make_second_range(node.inputs)) {
      if (input.graph) forEachNode(*input.graph, visit);
    }
  }
}

// The frame just inside the returned one is a `forward` too many.
const Frame* callerOfStrayForward(const Node& node) {
  if (node.modules == 0) return nullptr;
  const Frame* caller = nullptr;
  size_t calls = 0;
  for (auto [depth, frame] : llvm::enumerate(node.frames)) {
    const StringRef file = frame.file;
    const bool checkpoint = file.ends_with("torch/utils/checkpoint.py");
    const bool layer = frame.isInsideTorch() && file.contains("/nn/");
    if (frame.isInsideTorch() && !layer && !checkpoint) continue;  // the exporter's own
    const Frame* outer = depth > 0 ? &node.frames[depth - 1] : nullptr;
    if (checkpoint && outer != nullptr) return outer;
    // As in super().forward(x).
    if (outer != nullptr && StringRef(outer->code).contains("forward(")) continue;
    // PyTorch's layers are often made on the spot.
    if (++calls > node.modules && !layer) caller = outer;
  }
  return caller;
}

// Autograd puts this view on an input that a Function returns as it is.
bool viewsItself(const Node& node) {
  return node.target == "aten.view_as.default" && node.inputs.size() == 2 &&
         node.inputs[0].second.text == node.inputs[1].second.text;
}

class Search {
 public:
  explicit Search(const Graph& graph) {
    const llvm::Regex madeOnTheSpot(
        R"((^|[^[:alnum:]_])[A-Z][[:alnum:]_]*(\([^()]*\)|\[[^]]*])\()");
    const llvm::Regex self(R"((^|[^[:alnum:]_])self([^[:alnum:]_]|$))");
    forEachNode(graph, [&](const Node& node) {
      const Frame* caller = callerOfStrayForward(node);
      if (caller == nullptr || StringRef(caller->code).contains(".apply(")) return;
      const Frame& callee = *std::next(caller);
      if (!callee.isInsideTorch() && (madeOnTheSpot.match(caller->code) || self.match(callee.code)))
        modules_.emplace(caller->file, caller->line);
    });
  }

  // Of the values that a gradient can reach: null, or a call of a Function on the way to it.
  using Active = llvm::StringMap<const Frame*>;

  void propagate(const Graph& graph, Active& active) const {
    for (const Node& node : graph.nodes) {
      if (node.target == "aten.detach.default") continue;
      if (propagateThroughRegion(node, active)) continue;
      std::optional<const Frame*> state;
      for (const Argument& input : llvm::make_second_range(node.inputs)) {
        merge(state, active, input);
        for (const Argument& item : input.items) merge(state, active, item);
      }
      if (!state) continue;
      for (const Argument& output : node.outputs) {
        const auto meta = graph.tensors.find(output.text);
        if (meta != graph.tensors.end() &&
            llvm::is_contained({kFloat32, kFloat64}, meta->second.dtype)) {
          active[output.text] = *state != nullptr ? *state : functionAround(node);
        }
      }
    }
  }

 private:
  static void merge(std::optional<const Frame*>& state, const Active& active, const Argument& x) {
    if (x.kind == Argument::Kind::Name && active.contains(x.text) && !state.value_or(nullptr))
      state = active.lookup(x.text);
  }

  static void pass(const Active& from, const Argument& given, Active& to, const Argument& taken) {
    if (given.kind == Argument::Kind::Name && from.contains(given.text))
      to[taken.text] = from.lookup(given.text);
  }

  // A region without gradients counts too, since a Function's forward may open one.
  bool propagateThroughRegion(const Node& node, Active& active) const {
    const auto region = llvm::find_if(node.inputs, [](auto& x) { return bool(x.second.graph); });
    if (region == node.inputs.end()) return false;
    const Graph& graph = *region->second.graph;
    Active inner;
    for (auto [given, taken] :
         llvm::zip(llvm::make_range(std::next(region), node.inputs.end()), graph.inputs)) {
      pass(active, given.second, inner, taken);
    }
    propagate(graph, inner);
    for (auto [given, taken] : llvm::zip(graph.outputs, node.outputs))
      pass(inner, given, active, taken);
    return true;
  }

  const Frame* functionAround(const Node& node) const {
    const Frame* caller = callerOfStrayForward(node);
    if (caller != nullptr && !modules_.contains({caller->file, caller->line})) return caller;
    return viewsItself(node) ? usersFrame(node.frames) : nullptr;
  }

  std::set<CallSite> modules_;  // calls of stray forwards that are a module's all the same
};

}  // namespace

std::optional<SourceLine> findLostBackward(const ExportedProgram& program) {
  // lockstep.export has always kept them, also when it wrote no annotations.
  bool kept = program.annotations.has_value();
  forEachNode(program.graph,
              [&](const Node& node) { kept |= node.target == "lockstep.custom_gradient.default"; });
  if (kept) return std::nullopt;

  Search::Active active;
  for (auto [spec, argument] : llvm::zip(program.inputs, program.graph.inputs)) {
    const auto payload = program.weights.find(spec.state);
    if (spec.kind == InputSpec::Kind::Parameter && payload != program.weights.end() &&
        payload->second.meta.requiresGrad) {
      active[argument.text] = nullptr;
    }
  }
  Search(program.graph).propagate(program.graph, active);
  for (const Argument& output : program.graph.outputs) {
    if (const Frame* call = active.lookup(output.text)) return SourceLine{call->file, call->line};
  }
  return std::nullopt;
}

}  // namespace lockstep::pt2
