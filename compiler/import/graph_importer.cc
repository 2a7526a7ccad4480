#include "compiler/import/graph_importer.h"

#include "compiler/import/complex_values.h"
#include "compiler/import/control_flow.h"
#include "compiler/import/expression.h"
#include "compiler/import/op_table.h"
#include "compiler/import/used_names.h"
#include "llvm/ADT/ScopeExit.h"
#include "mlir/IR/Diagnostics.h"
#include "ops/generators.h"
#include "ops/pointwise.h"
#include "ops/precision.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

using Scope = llvm::StringMap<Object>;

constexpr llvm::StringLiteral kGradRegion = "higher_order.wrap_with_set_grad_enabled";
constexpr llvm::StringLiteral kAutocastRegion = "higher_order.wrap_with_autocast";
// These pass gradients on even in a region without any, as autograd's own do.
bool ignoresGradMode(llvm::StringRef target) {
  return target == "lockstep.watch.default" || target == "lockstep.pullback.default";
}

Object lookUp(const Scope& scope, const Argument& argument) {
  if (argument.kind == Argument::Kind::Name) {
    const auto found = scope.find(argument.text);
    expect(found != scope.end(), "the archive uses '" + argument.text + "' without defining it");
    return found->second;
  }
  if (argument.kind != Argument::Kind::List) return literalObject(argument);
  Object list(Tensors{});
  for (const Argument& item : argument.items) list.items.push_back(lookUp(scope, item));
  return list;
}

void define(Scope& scope, llvm::ArrayRef<Argument> names, llvm::ArrayRef<Object> values) {
  for (auto [name, value] : llvm::zip(names, values)) {
    if (name.kind == Argument::Kind::Name) scope[name.text] = value;
  }
}

class GraphImporter {
 public:
  explicit GraphImporter(Context& context) : context_(context), b_(context.builder()) {}

  std::optional<Objects> run(const Graph& graph, llvm::ArrayRef<Object> arguments) {
    Objects results;
    try {
      results = importBody(graph, arguments);
    } catch (const ProgramError&) {
      if (!failed_) throw;
    }
    reportUnsupported();
    return failed_ ? std::nullopt : std::optional(results);
  }

 private:
  // Uses of one unsupported thing on one line, as in each of 48 layers.
  struct Gap {
    std::string what;
    SourceLine source;
    int uses;
  };

  Objects importBody(const Graph& graph, llvm::ArrayRef<Object> arguments) {
    expect(arguments.size() == graph.inputs.size(), "a region has the wrong number of inputs");
    Scope scope;
    define(scope, graph.inputs, arguments);
    for (const Node& node : graph.nodes) {
      // Size arithmetic and assertions often have no line, and belong to the op before them.
      const bool makesTensor = llvm::any_of(node.outputs, [&](const Argument& output) {
        return graph.tensors.contains(output.text);
      });
      if (makesTensor || !node.source.file.empty())
        b_.setLocation(makeLocation(b_.getContext(), node.source));
      try {
        define(scope, node.outputs, importNode(graph, node, scope));
        continue;
      } catch (const Unsupported& error) {
        addGap(node, error.what());
        addGapsWithin(node);
      } catch (const ProgramError& error) {
        // After a stand-in, an error may be no more than its echo.
        if (!failed_) mlir::emitError(b_.location()) << node.target << ": " << error.what();
      }
      failed_ = true;
      for (const Argument& output : node.outputs) addStandIn(graph, output.text, scope);
    }
    Objects results;
    for (const Argument& output : graph.outputs) results.push_back(lookUp(scope, output));
    return results;
  }

  Objects importNode(const Graph& graph, const Node& node, const Scope& scope) {
    if (isRegion(node)) return importRegion(node, scope);
    if (isHigherOrderControl(node)) return importControl(node, scope);
    const bool complex = involvesComplex(graph, node);
    const std::optional<OpTable::Match> match = table_.find(node.target, complex);
    supportOnly(match.has_value(), table_.find(node.target) ? "with complex elements" : "");
    Objects arguments;
    for (const Argument& input : llvm::make_second_range(node.inputs)) {
      arguments.push_back(lookUp(scope, input));
    }
    const auto forget = llvm::make_scope_exit([&] { context_.forgetWidened(); });
    Call call(context_, graph, node, arguments, /*widens=*/match->entry->memory != Memory::View);
    const Object returned = [&] {
      const PrecisionScope scope(b_, complex ? b_.getF32Type() : halfTypeOf(graph, node));
      return match->entry->rule(call);
    }();
    Objects results = returned.kind == Object::Kind::List ? returned.items : Objects{returned};
    results.resize(node.outputs.size());

    for (auto [index, result] : llvm::enumerate(results)) {
      if (node.outputs[index].kind != Argument::Kind::Name) continue;
      if (result.isNone()) {
        supportOnly(!isRead(graph, node.outputs[index].text), "with its auxiliary results in use");
        continue;
      }
      const bool tensor = graph.tensors.contains(node.outputs[index].text);
      if (tensor && result.isComplex() && isComplex(call.resultMeta(index).dtype)) {
        for (auto [part, x] : llvm::enumerate(result.items))
          x = settle(call, *match, partMeta(call.resultMeta(index)), x.tensor, part);
        continue;
      }
      expect(tensor ? result.isTensor() : result.isNumber(), "the archive expects another result");
      if (tensor) result = settle(call, *match, call.resultMeta(index), result.tensor);
      if (!tensor) restoreOperands(graph, node, result);
    }
    return results;
  }

  bool isRead(const Graph& graph, llvm::StringRef name) {
    const auto [names, fresh] = used_.try_emplace(&graph);
    if (fresh) names->second = usedNames(graph);
    return names->second.contains(name);
  }

  // PyTorch can make one node of a product or a sum of three sizes, as for the numel() of a custom
  // op's result, and then saves only two of its operands. The node's recorded value has them all.
  void restoreOperands(const Graph& graph, const Node& node, Object& result) {
    constexpr llvm::StringLiteral kVariadic[] = {"_operator.mul", "_operator.add", "torch.sym_max",
                                                 "torch.sym_min"};
    const auto recorded = graph.integers.find(node.outputs[0].text);
    if (!llvm::is_contained(kVariadic, node.target) || recorded == graph.integers.end() ||
        result.kind != Object::Kind::Integer || result.tensor)
      return;
    const std::optional<Size> whole = archiveSize(context_, recorded->second.expression);
    if (!whole) return;
    const std::optional<int64_t> hint = context_.hint(*whole);
    const bool differs = hint && hint != context_.hint(result.integer).value_or(*hint);
    if (differs || whole->symbols().size() > result.integer.symbols().size()) result = *whole;
  }

  // The type of the node's first result, if that is half precision.
  mlir::Type halfTypeOf(const Graph& graph, const Node& node) {
    const auto meta =
        node.outputs.empty() ? graph.tensors.end() : graph.tensors.find(node.outputs[0].text);
    if (meta == graph.tensors.end()) return {};
    const mlir::Type element = context_.elementType(meta->second.dtype);
    return isHalf(element) ? element : nullptr;
  }

  // Gives what an entry computed the type and the memory that PyTorch would.
  Tensor settle(Call& call, const OpTable::Match& match, TensorMeta meta, Tensor x,
                size_t part = 0) {
    if (const mlir::Type element = context_.elementType(meta.dtype); isHalf(element)) {
      const Tensor narrow = context_.narrowForm(x);
      x = narrow && narrow.element() == element ? narrow : cast(x, element);
    }
    if (call.liftedScalar() && meta.sizes.empty()) x = reshape(x, {});
    if (std::ssize(meta.sizes) != x.rank() && call.mayMisrecordRanks()) {
      meta.sizes = meta.strides = std::vector<SymInt>(x.rank());
    }
    const Memory memory = match.entry->memory;
    if (match.inPlace && memory != Memory::View) {
      const Tensor self = call.givenSelf(part);
      if (x.value() != self.value()) context_.write(self, x);
      return compared(self, meta);
    }
    x = compared(x, meta);
    if (memory == Memory::SelfOrFresh && call.isArgument(x)) return x;
    if (memory != Memory::View) {
      const Axes order = context_.memoryOrder(meta);
      if (!order.empty() || isView(x) || call.isArgument(x)) x = lockstep::copy(x, order);
    }
    // An extent that a guard has pinned to 1 must be a literal, or it would not broadcast.
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const Size extent = x.dim(axis);
      if (!extent.isConstant() && meta.sizes[axis].hint == 1 &&
          (meta.sizes[axis].expression.empty() || context_.facts().proves(equal(extent, 1)))) {
        x = context_.fixAtOne(x, axis);
      }
    }
    return context_.gradEnabled() || ignoresGradMode(call.target()) ? x : detach(x);
  }

  Tensor compared(const Tensor& x, const TensorMeta& meta) {
    supportOnly(meta.strided, "with a sparse result");
    const mlir::Type element = context_.elementType(meta.dtype);
    auto agrees = [&](const Size& ours, const SymInt& theirs) {
      const std::optional<int64_t> hint = context_.hint(ours);
      return !hint || !theirs.hint || hint == theirs.hint;
    };
    if (x.element() == element && std::ranges::equal(x.shape(), meta.sizes, agrees)) return x;
    Shape recorded;
    for (const SymInt& size : meta.sizes) {
      recorded.push_back(size.hint ? Size(*size.hint) : Size::unknown());
    }
    throw ProgramError("the importer made " + nameOf(x.element()) + str(x.shape()) +
                       " where the archive records " + nameOf(element) + str(recorded) +
                       "; unless the archive was edited, this is a bug in Lockstep");
  }

  static bool isRegion(const Node& node) {
    return node.target == kGradRegion || node.target == kAutocastRegion;
  }

  // The inputs are the region's settings, its graph, and then that graph's arguments.
  Objects importRegion(const Node& node, const Scope& scope) {
    const bool autocast = node.target == kAutocastRegion;
    const size_t place = autocast ? 4 : 1;
    expect(node.inputs.size() > place && node.inputs[place].second.graph, "a region has no graph");
    const bool enabled = node.inputs[autocast ? 2 : 0].second.integer != 0;
    // Where autocast is on, the archive's types already say what it does.
    const PrecisionScope float32(b_, autocast && !enabled ? b_.getF32Type() : nullptr);
    Objects arguments;
    for (const auto& input : llvm::drop_begin(node.inputs, place + 1)) {
      arguments.push_back(lookUp(scope, input.second));
    }
    const bool outer = context_.gradEnabled();
    context_.setGradEnabled(autocast ? outer : enabled);
    Objects results = importBody(*node.inputs[place].second.graph, arguments);
    context_.setGradEnabled(outer);
    return results;
  }

  Objects importControl(const Node& node, const Scope& scope) {
    Objects arguments;
    for (const Argument& input : llvm::make_second_range(node.inputs))
      arguments.push_back(input.graph ? Object() : lookUp(scope, input));
    return importHigherOrderControl(
        context_, node, arguments,
        [&](const Graph& body, llvm::ArrayRef<Object> own) { return importBody(body, own); });
  }

  // ---- The report

  void addStandIn(const Graph& graph, const std::string& name, Scope& scope) {
    auto sizeOf = [&](const SymInt& size) {
      return archiveSize(context_, size.expression).value_or(size.hint.value_or(0));
    };
    try {
      if (const auto tensor = graph.tensors.find(name); tensor != graph.tensors.end()) {
        const Shape shape = llvm::map_to_vector<4>(tensor->second.sizes, sizeOf);
        scope[name] =
            constant(b_, checkedType(context_.elementType(tensor->second.dtype), shape), 0);
      } else if (const auto integer = graph.integers.find(name); integer != graph.integers.end()) {
        scope[name] = sizeOf(integer->second);
      }
    } catch (const ProgramError&) {
      // Its users fail in turn, and are still reported if they are unknown ops.
      scope.erase(name);
    }
  }

  void addGap(const Node& node, llvm::StringRef detail) {
    const std::string what = detail.empty() ? node.target : node.target + " " + detail.str();
    const SourceLine source = node.source.file.empty() ? sourceOf(b_.location()) : node.source;
    const auto same = llvm::find_if(gaps_, [&](const Gap& gap) {
      return gap.source.line == source.line && gap.what == what && gap.source.file == source.file;
    });
    if (same == gaps_.end()) {
      gaps_.push_back({what, source, 1});
    } else {
      ++same->uses;
    }
  }

  // For the graphs of a node that is itself unsupported.
  void addGapsWithin(const Node& node) {
    for (const Argument& input : llvm::make_second_range(node.inputs)) {
      if (!input.graph) continue;
      for (const Node& inner : input.graph->nodes) {
        if (!isRegion(inner) && !isHigherOrderControl(inner) && !table_.find(inner.target))
          addGap(inner, "");
        addGapsWithin(inner);
      }
    }
  }

  void reportUnsupported() {
    if (gaps_.empty()) return;
    mlir::InFlightDiagnostic report = mlir::emitError(b_.getUnknownLoc());
    report << "the model uses operations that Lockstep does not support; rewrite these lines with "
              "those that docs/ops.md lists";
    for (const Gap& gap : gaps_) {
      mlir::Diagnostic& note = report.attachNote(makeLocation(b_.getContext(), gap.source));
      note << "unsupported: " << gap.what;
      if (gap.uses > 1) note << ", " << gap.uses << " times";
    }
  }

  Context& context_;
  Builder& b_;
  const OpTable table_;
  llvm::DenseMap<const Graph*, llvm::DenseSet<llvm::StringRef>> used_;
  std::vector<Gap> gaps_;
  bool failed_ = false;
};

}  // namespace

std::optional<Objects> importGraph(Context& context, const Graph& graph,
                                   llvm::ArrayRef<Object> arguments) {
  return GraphImporter(context).run(graph, arguments);
}

Object literalObject(const Argument& argument) {
  switch (argument.kind) {
    case Argument::Kind::None:
      return {};
    case Argument::Kind::Truth:
      return argument.integer != 0 ? allOf({}) : anyOf({});
    case Argument::Kind::Integer:
      return Size(argument.integer);
    case Argument::Kind::Real:
      return Object::ofReal(argument.real);
    case Argument::Kind::Complex:
      return Object::ofComplex(Object::ofReal(argument.real), Object::ofReal(argument.imaginary));
    case Argument::Kind::Text:
      return Object::ofText(argument.text);
    default:
      throw Unsupported("with an argument of kind '" + argument.text + "'");
  }
}

}  // namespace lockstep::pt2
