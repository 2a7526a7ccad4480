#include "compiler/import/signature.h"

#include "compiler/import/expression.h"
#include "compiler/import/graph_importer.h"
#include "llvm/ADT/StringExtras.h"
#include "ops/program.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

using llvm::StringRef;
using Kind = InputSpec::Kind;

std::string unique(std::string name, std::set<std::string>& taken) {
  while (!taken.insert(name).second) name += "_";
  return name;
}

// The archive's name for a symbol that is not bound yet; otherwise empty.
StringRef unboundName(StringRef symbol) { return symbol.consume_front("unbound.") ? symbol : ""; }

// Such as "logits" or "hidden_states_2"; empty if no step has a key.
std::string nameOf(const Path& path) {
  std::string name;
  for (const PathStep& step : path) {
    if (name.empty()) {
      name = step.key;
    } else {
      name += "_" + (step.key.empty() ? std::to_string(step.index) : step.key);
    }
  }
  return name;
}

// Names the tensor in whatever goes wrong.
void about(const llvm::Twine& tensor, llvm::function_ref<void()> work) {
  try {
    work();
  } catch (const Unsupported& error) {
    throw ProgramError(tensor + " " + error.what() + " is not supported");
  } catch (const ProgramError& error) {
    throw ProgramError(tensor + " cannot be used: " + error.what());
  }
}

}  // namespace

// --------------------------------------------------------------------------------------- inputs

const TensorMeta* Signature::metaOf(const Argument& argument) const {
  const auto found = program_.graph.tensors.find(argument.text);
  const bool tensor =
      argument.kind == Argument::Kind::Name && found != program_.graph.tensors.end();
  return tensor ? &found->second : nullptr;
}

Size Signature::newSymbol(StringRef input, const llvm::Twine& suffix, const SymInt& size) {
  std::string name = (input + suffix).str();
  std::ranges::replace_if(name, [](char c) { return !llvm::isAlnum(c); }, '_');
  name = unique(llvm::isDigit(name[0]) ? "_" + name : name, symbols_);
  if (size.hint) context_.setHint(name, *size.hint);
  return Size::symbol(name);
}

// By now every symbol that stands alone somewhere is bound. An extent such as 2*s + 1 whose s is
// not gets a symbol itself, and s follows from that.
Size Signature::inputExtent(StringRef input, size_t axis, const SymInt& size) {
  if (size.expression.empty()) return size.hint.value_or(0);
  const std::optional<Size> parsed = archiveSize(context_, size.expression);
  expect(parsed.has_value(), "its extent " + size.expression + " is not understood");
  std::vector<std::string> open = parsed->symbols();
  llvm::erase_if(open, [](StringRef symbol) { return unboundName(symbol).empty(); });
  if (open.empty()) return *parsed;
  const Size extent = newSymbol(input, "_dim" + llvm::Twine(axis), size);
  const auto line = parsed->linearIn(Size::symbol(open[0]).asAtom());
  expect(open.size() == 1 && line, "its extent " + parsed->str() + " cannot be solved");
  const auto& [slope, rest] = *line;
  context_.bind(unboundName(open[0]), floorDiv(extent - rest, slope));
  divisibility_.push_back(equal(mod(extent - rest, slope), 0));
  return extent;
}

void Signature::addInputs() {
  std::vector<std::pair<StringRef, const TensorMeta*>> inputs;
  for (auto [spec, argument] : llvm::zip(program_.inputs, program_.graph.inputs)) {
    if (spec.kind == Kind::User && argument.kind == Argument::Kind::Name) {
      inputs.emplace_back(argument.text, metaOf(argument));
    }
  }
  for (const auto& [name, meta] : inputs) {
    if (meta == nullptr) continue;
    for (auto [axis, size] : llvm::enumerate(meta->sizes)) {
      const Size parsed = archiveSize(context_, size.expression).value_or(0);
      if (const StringRef symbol = unboundName(parsed.asSymbol()); !symbol.empty()) {
        context_.bind(symbol, newSymbol(name, "_dim" + llvm::Twine(axis), size));
      }
    }
  }

  Builder& b = context_.builder();
  for (const auto& [name, meta] : inputs) {
    about("the input '" + name + "'", [&] {
      supportOnly(meta ? meta->strided : program_.graph.integers.contains(name.str()),
                  "as anything but a dense tensor or an integer");
      Shape shape;
      for (size_t axis = 0; meta && axis < meta->sizes.size(); ++axis) {
        shape.push_back(inputExtent(name, axis, meta->sizes[axis]));
      }
      const mlir::Type element = meta ? context_.elementType(meta->dtype) : b.getI64Type();
      const mlir::Attribute axis = shape.empty() ? nullptr : b.getI64IntegerAttr(0);
      const Tensor input =
          b.apply<InputOp>({}, {{"name", name}, {"batch_axis", axis}}, checkedType(element, shape));
      expect(inputs_.emplace(name, input).second, "its name is taken");
    });
  }
}

// --------------------------------------------------------------------------------------- states

void Signature::addState(const std::string& name, Kind kind, const Archive& archive, Model& model) {
  if (stateByName_.contains(name)) return;
  const auto& payloads = kind == Kind::Constant ? program_.constants : program_.weights;
  const auto found = payloads.find(name);
  expect(found != payloads.end(), "the archive does not hold it");
  const Payload& payload = found->second;
  expect(!payload.pickled,
         "it is pickled, as tensor subclasses are, and Lockstep never unpickles; make it a plain "
         "tensor before exporting");
  supportOnly(payload.meta.strided, "with a sparse layout");
  const mlir::Type element = context_.elementType(payload.meta.dtype);
  const StoredView view(payload, byteWidth(element));

  const auto [tie, fresh] = stateByView_.emplace(view, states_.size());
  stateByName_[name] = tie->second;
  if (fresh) {
    states_.push_back({view, {}, kind, false});
    std::shared_ptr<const std::string>& storage = storages_[view.entry];
    if (!storage) storage = std::make_shared<std::string>(archive.read(view.entry));
    const Bytes bytes = rowMajor(view, storage);
    model.weights[name] = bytes.span;
    model.storage.push_back(bytes.owner);
  }
  State& state = states_[tie->second];
  state.names.push_back(name);
  state.trainable |= kind == Kind::Parameter && payload.meta.requiresGrad && isFloat(element);
}

// Two states are two tensors here, which is right for shared memory only while neither changes.
void Signature::expectNoSharedWrites() const {
  auto changes = [&](const State& state) {
    return state.trainable || context_.wasWritten(state.seen);
  };
  // The map's order keeps the views of one storage together.
  for (auto first = stateByView_.begin(); first != stateByView_.end(); ++first) {
    for (auto second = std::next(first);
         second != stateByView_.end() && second->first.entry == first->first.entry; ++second) {
      const State& a = states_[first->second];
      const State& b = states_[second->second];
      expect(!((changes(a) || changes(b)) && overlap(a.view, b.view)),
             "'" + a.names[0] + "' and '" + b.names[0] +
                 "' share memory without being the same tensor, and one of them changes; keep one "
                 "and take the other from it in forward, or clone it");
    }
  }
}

// ---------------------------------------------------------------------------------------- begin

Object Signature::argumentFor(const InputSpec& spec, const Argument& argument) {
  auto inExportedOrder = [&](const Tensor& x) {
    const TensorMeta* meta = metaOf(argument);
    const Axes order = meta != nullptr ? context_.memoryOrder(*meta) : Axes();
    return order.empty() ? x : lockstep::copy(x, order);
  };
  if (spec.kind != Kind::User) {
    State& state = states_[stateByName_.at(spec.state)];
    if (state.seen.value() == state.stored.value()) state.seen = inExportedOrder(state.stored);
    return state.seen;
  }
  if (argument.kind != Argument::Kind::Name) return literalObject(argument);
  Tensor& input = inputs_.at(argument.text);
  if (metaOf(argument) != nullptr) return input = inExportedOrder(input);

  // An integer that was marked dynamic.
  const SymInt& declared = program_.graph.integers.at(argument.text);
  const Size value = context_.toSize(Object::ofScalar(input));
  if (declared.hint) context_.setHint(value.asSymbol(), *declared.hint);
  const Size parsed = archiveSize(context_, declared.expression).value_or(value);
  if (const StringRef symbol = unboundName(parsed.asSymbol()); !symbol.empty()) {
    context_.bind(symbol, value);
  } else if (context_.hint(parsed)) {
    context_.require(equal(value, parsed), "the input '" + argument.text + "' was this at export");
  }
  return value;
}

std::vector<Object> Signature::begin(const Archive& archive, Model& model) {
  addInputs();
  auto add = [&](const std::string& name, Kind kind) {
    about("the tensor '" + name + "'", [&] { addState(name, kind, archive, model); });
  };
  for (const InputSpec& spec : program_.inputs) {
    if (spec.kind != Kind::User) add(spec.state, spec.kind);
  }
  for (const auto& [name, payload] : program_.weights) {
    add(name, payload.parameter ? Kind::Parameter : Kind::Buffer);
  }
  storages_.clear();

  Builder& b = context_.builder();
  for (State& state : states_) {
    const llvm::SmallVector<StringRef> names(state.names.begin(), state.names.end());
    const StringRef kind = state.kind == Kind::Parameter ? "parameter"
                           : state.kind == Kind::Buffer  ? "buffer"
                                                         : "constant";
    const Shape shape(state.view.sizes.begin(), state.view.sizes.end());
    state.seen = state.stored =
        b.apply<StateOp>({},
                         {{"names", b.getStrArrayAttr(names)},
                          {"kind", kind},
                          {"trainable", b.flag(state.trainable)}},
                         checkedType(context_.elementType(state.view.dtype), shape));
  }

  for (const Condition& condition : divisibility_) {
    context_.require(condition, "the extent was exported as a multiple of another size");
  }
  std::vector<Object> arguments;
  for (auto [spec, argument] : llvm::zip(program_.inputs, program_.graph.inputs)) {
    arguments.push_back(argumentFor(spec, argument));
  }
  return arguments;
}

// --------------------------------------------------------------------------------------- finish

void Signature::addOutputs(llvm::ArrayRef<Object> results) {
  Builder& b = context_.builder();
  const mlir::Location last = b.location();
  std::set<std::string> names;
  for (auto [spec, result] : llvm::zip(program_.outputs, results)) {
    if (spec.kind != OutputSpec::Kind::User || !(result.isTensor() || result.isNumber())) continue;
    Tensor value = result.tensor;
    b.setLocation(value ? value.value().getLoc() : last);
    if (!result.isTensor()) {
      const bool real = result.kind == Object::Kind::Real;
      const unsigned width = result.kind == Object::Kind::Truth ? 1 : 64;
      value =
          context_.toTensor(result, real ? mlir::Type(b.getF32Type()) : b.getIntegerType(width));
    }
    std::string name = nameOf(spec.path);
    if (names.empty() && isFloat(value.element()) && value.elements() == 1) {
      name = "loss";
      value = reshape(value, {});
    }
    name = unique(name.empty() ? "output_" + std::to_string(names.size()) : name, names);
    b.make<OutputOp>(value.value(), {{"name", StringRef(name)}}, {});
  }
  expect(!names.empty(), "forward returns no tensor; it must return the loss first");
  b.setLocation(last);
}

void Signature::finish(llvm::ArrayRef<Object> results) {
  addOutputs(results);

  // A functionalised graph returns the new values. All are taken before any is stored.
  llvm::SmallVector<std::pair<Tensor, Tensor>> mutations;
  for (auto [spec, result] : llvm::zip(program_.outputs, results)) {
    if (spec.kind != OutputSpec::Kind::StateMutation) continue;
    const auto state = stateByName_.find(spec.target);
    expect(state != stateByName_.end() && result.isTensor(),
           "the archive is malformed: it cannot update '" + spec.target + "'");
    mutations.emplace_back(states_[state->second].seen, copy(result.tensor));
  }
  context_.setGradEnabled(false);
  for (const auto& [target, value] : mutations) context_.write(target, value);
  for (const State& state : states_) {
    if (state.seen.value() != state.stored.value() && context_.wasWritten(state.seen)) {
      context_.write(state.stored, state.seen);
    }
  }
  expectNoSharedWrites();
}

}  // namespace lockstep::pt2
