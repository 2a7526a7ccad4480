#include "compiler/import/signature.h"

#include "compiler/import/complex_values.h"
#include "compiler/import/expression.h"
#include "compiler/import/graph_importer.h"
#include "compiler/import/used_names.h"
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

struct Output {
  const Path* path;
  Tensor value;
};

bool couldBeLoss(const Output& output) {
  return isFloat(output.value.element()) && output.value.elements() == 1;
}

// Puts the loss first. It is what a dict or a record calls "loss", and otherwise the first item.
// Returns the candidates if a dict has several scalars and none of that name.
// python/lockstep/_interface.py has the same rule.
std::vector<std::string> putLossFirst(std::vector<Output>& outputs) {
  llvm::MutableArrayRef<Output> within = outputs;
  for (size_t depth = 0; depth < within.front().path->size(); ++depth) {
    auto stepOf = [&](const Output& output) {
      return depth < output.path->size() ? (*output.path)[depth] : PathStep();
    };
    const auto* named = llvm::find_if(within, [&](auto& x) { return stepOf(x).key == "loss"; });
    const PathStep step = stepOf(named != within.end() ? *named : within.front());
    if (named == within.end() && !step.key.empty() && !step.inTuple &&
        llvm::count_if(within, couldBeLoss) > 1) {
      std::vector<std::string> names;
      for (const Output& output : llvm::make_filter_range(within, couldBeLoss))
        names.push_back(nameOf(*output.path));
      return names;
    }
    within = within.drop_until([&](const Output& x) { return stepOf(x).index == step.index; });
    within = within.take_while([&](const Output& x) { return stepOf(x).index == step.index; });
  }
  const auto loss = outputs.begin() + (within.data() - outputs.data());
  std::rotate(outputs.begin(), loss, loss + 1);
  return {};
}

// As torch.view_as_real sees a complex tensor. StoredView refuses the numbers that are left as they
// are.
Payload asReal(Payload payload) {
  auto twice = [](SymInt& steps) {
    if (steps.hint > 0 && steps.hint < INT64_MAX / 2) steps.hint = steps.hint.value_or(0) * 2;
  };
  TensorMeta& meta = payload.meta = partMeta(payload.meta);
  twice(meta.offset);
  llvm::for_each(meta.strides, twice);
  meta.sizes.push_back({.hint = 2});
  meta.strides.push_back({.hint = 1});
  return payload;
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

std::optional<int64_t> Signature::batchAxisOf(const std::string& input, size_t rank) const {
  if (!program_.annotations || !program_.annotations->batchAxes.contains(input))
    return rank == 0 ? std::nullopt : std::optional<int64_t>(0);
  const std::optional<int64_t> axis = program_.annotations->batchAxes.at(input);
  expect(!axis || (*axis >= 0 && std::cmp_less(*axis, rank)), "its batch axis is out of range");
  return axis;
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
      const std::optional<int64_t> rows = batchAxisOf(name.str(), shape.size());
      const mlir::Attribute axis = rows ? b.getI64IntegerAttr(*rows) : nullptr;
      const Tensor input =
          b.apply<InputOp>({}, {{"name", name}, {"batch_axis", axis}}, checkedType(element, shape));
      expect(inputs_.emplace(name, input).second, "its name is taken");
    });
  }
}

// --------------------------------------------------------------------------------------- states

const Payload& Signature::payloadOf(const std::string& name, Kind kind) const {
  const auto& payloads = kind == Kind::Constant ? program_.constants : program_.weights;
  const auto found = payloads.find(name);
  expect(found != payloads.end(), "the archive does not hold it");
  return found->second;
}

void Signature::addState(const std::string& name, Kind kind) {
  if (stateByName_.contains(name)) return;
  const Payload& payload = payloadOf(name, kind);
  expect(!payload.pickled,
         "it is pickled, as tensor subclasses are, and Lockstep never unpickles; make it a plain "
         "tensor before exporting");
  supportOnly(payload.meta.strided, "with a sparse layout");
  expect(!payload.hollow || kind != Kind::Constant ||
             (program_.annotations && program_.annotations->ofTrainer),
         "it is on the meta device, and no file of weights will give its value, since it is not in "
         "the model's state_dict; build the module that holds it on the CPU");
  const bool complex = isComplex(payload.meta.dtype);
  if (complex && kind != Kind::Constant) {
    throw ProgramError(
        "it has complex elements, which are not supported in a state_dict; store "
        "torch.view_as_real of it, and call torch.view_as_complex in forward");
  }
  const mlir::Type element = context_.elementType(partType(payload.meta.dtype));
  const StoredView view(complex ? asReal(payload) : payload, byteWidth(element));

  const auto [tie, fresh] = stateByView_.emplace(view, states_.size());
  stateByName_[name] = tie->second;
  if (fresh) states_.push_back({view, {}, kind, false, payload.hollow});
  State& state = states_[tie->second];
  state.names.push_back(name);
  state.trainable |= trainsAs({kind, name}) && isFloat(element);
}

bool Signature::trainsAs(const InputSpec& spec) const {
  return spec.kind == Kind::Parameter && payloadOf(spec.state, spec.kind).meta.requiresGrad;
}

bool Signature::isAveraged(const State& state) const {
  return program_.annotations && llvm::any_of(state.names, [&](const std::string& name) {
           return program_.annotations->averaged.contains(name);
         });
}

void Signature::readWeights(const Archive& archive, Model& model) const {
  // The map's order keeps the views of one storage together.
  std::string entry;
  std::shared_ptr<const std::string> storage;
  for (const auto& [view, index] : stateByView_) {
    const std::vector<std::string>& names = states_[index].names;
    if (states_[index].hollow) {
      model.lacksWeights = true;
      continue;
    }
    about("the tensor '" + names[0] + "'", [&] {
      if (std::exchange(entry, view.entry) != view.entry)
        storage = std::make_shared<std::string>(archive.read(view.entry));
      const Bytes bytes = rowMajor(view, storage);
      for (const std::string& name : names) model.weights[name] = bytes.span;
      model.storage.push_back(bytes.owner);
    });
  }
}

// The graph reads a tied parameter under one of its names only. Under two, they are two parameters
// on one memory, which PyTorch would update one after the other, each with an optimiser's state.
void Signature::expectTiesAreParameters() const {
  const llvm::DenseSet<StringRef> used = usedNames(program_.graph);
  std::map<size_t, std::string> read;
  for (auto [spec, argument] : llvm::zip(program_.inputs, program_.graph.inputs)) {
    if (!trainsAs(spec)) continue;
    // Tensors without elements have no memory to tell them apart, and nothing to update.
    const State& state = states_[stateByName_.at(spec.state)];
    if (state.names.size() == 1 || state.view.elements == 0 || !used.contains(argument.text))
      continue;
    const auto [other, fresh] = read.emplace(stateByName_.at(spec.state), spec.state);
    expect(fresh, "'" + other->second + "' and '" + spec.state +
                      "' are two parameters on the same memory; to tie them, assign the one "
                      "parameter to both names, and not its .data");
  }
}

// torch.export.save does not record which tensors on the meta device are tied. The graph reads a
// tied one under one of its names only, so an unread tensor may be another name for one of its
// type.
void Signature::expectNoLostTies() const {
  if (program_.annotations) return;
  using Type = std::tuple<Kind, int64_t, std::vector<int64_t>>;
  const llvm::DenseSet<StringRef> used = usedNames(program_.graph);
  std::map<Type, std::string> read, unread;
  for (auto [spec, argument] : llvm::zip(program_.inputs, program_.graph.inputs)) {
    if (spec.kind == Kind::User) continue;
    const State& state = states_[stateByName_.at(spec.state)];
    if (!state.hollow) continue;
    (used.contains(argument.text) ? read : unread)
        .emplace(Type(state.kind, state.view.dtype, state.view.sizes), spec.state);
  }
  for (const auto& [type, name] : unread) {
    if (!read.contains(type)) continue;
    throw ProgramError("'" + name + "' is on the meta device and forward does not read it, so it " +
                       "may be tied to another tensor, such as '" + read[type] +
                       "', which torch.export.save does not record; write the archive with "
                       "lockstep.export");
  }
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
    if (isComplex(payloadOf(spec.state, spec.kind).meta.dtype))
      return objectOf(deinterleaved(state.seen));
    if (state.seen.value() == state.stored.value()) state.seen = inExportedOrder(state.stored);
    // A buffer or a frozen parameter may lie on a weight's memory.
    return state.trainable && !trainsAs(spec) ? detach(state.seen) : state.seen;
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

std::vector<Object> Signature::begin() {
  addInputs();
  auto add = [&](const std::string& name, Kind kind) {
    about("the tensor '" + name + "'", [&] { addState(name, kind); });
  };
  for (const InputSpec& spec : program_.inputs) {
    if (spec.kind != Kind::User) add(spec.state, spec.kind);
  }
  for (const auto& [name, payload] : program_.weights) {
    add(name, payload.parameter ? Kind::Parameter : Kind::Buffer);
  }
  if (program_.annotations) {
    // Some are only for the graph of the other mode.
    for (const std::string& name : llvm::make_first_range(program_.constants))
      add(name, Kind::Constant);
  }
  expectTiesAreParameters();
  expectNoLostTies();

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
                          {"trainable", b.flag(state.trainable)},
                          {"averaged", b.flag(isAveraged(state))}},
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

std::vector<std::string> Signature::addOutputs(llvm::ArrayRef<Object> results) {
  Builder& b = context_.builder();
  std::vector<Output> outputs;
  for (auto [spec, result] : llvm::zip(program_.outputs, results)) {
    expect(!result.isComplex(),
           "an output with complex elements is not supported; return torch.view_as_real of it");
    if (spec.kind != OutputSpec::Kind::User || !(result.isTensor() || result.isNumber())) continue;
    const mlir::Type element = result.kind == Object::Kind::Real
                                   ? mlir::Type(b.getF32Type())
                                   : b.getIntegerType(result.kind == Object::Kind::Truth ? 1 : 64);
    outputs.push_back(
        {&spec.path, result.isTensor() ? result.tensor : context_.toTensor(result, element)});
  }
  expect(!outputs.empty(), "forward returns no tensor; it must return the loss first");
  std::vector<std::string> rivals = putLossFirst(outputs);

  const mlir::Location last = b.location();
  std::set<std::string> names;
  for (const Output& output : outputs) {
    b.setLocation(output.value.value().getLoc());
    const bool loss = names.empty() && rivals.empty() && couldBeLoss(output);
    std::string name = loss ? "loss" : nameOf(*output.path);
    name = unique(name.empty() ? "output_" + std::to_string(names.size()) : name, names);
    b.make<OutputOp>((loss ? reshape(output.value, {}) : output.value).value(),
                     {{"name", StringRef(name)},
                      {"kept", b.flag(program_.annotations && program_.annotations->keepsOutputs)}},
                     {});
  }
  b.setLocation(last);
  return rivals;
}

std::vector<std::string> Signature::finish(llvm::ArrayRef<Object> results) {
  std::vector<std::string> rivals = addOutputs(results);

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
  return rivals;
}

}  // namespace lockstep::pt2
