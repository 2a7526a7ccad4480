#include "compiler/import/exported_program.h"

#include "compiler/import/json.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "ops/core/shape_inference.h"

namespace lockstep::pt2 {
namespace {

using llvm::StringRef;

constexpr int64_t kSchemaVersion = 8;
constexpr int64_t kStridedLayout = 7;

constexpr size_t kMaxRank = 64;
constexpr llvm::StringLiteral kNamedTuple = "collections.namedtuple";
// What lockstep.export notes on the nodes inside a checkpoint.
constexpr llvm::StringLiteral kCheckpointKey = "lockstep.checkpoint";
// python/lockstep/_archive.py writes it.
constexpr const char* kAnnotationsEntry = "extra/lockstep.json";
// Version 2 adds the update, which a reader of version 1 would leave out without a word.
constexpr int64_t kAnnotationsVersion = 2;

// --------------------------------------------------------------------------------------- graphs

SymInt readSymInt(const Json& json) {
  const Json value = json.choice();
  if (value.name() == "as_int") return {.hint = value.integer()};
  return {
      .expression = value["expr_str"].text(),
      .hint = value["hint"].isNull() ? std::nullopt : value["hint"]["as_int"].optionalInteger()};
}

TensorMeta readMeta(const Json& json) {
  TensorMeta meta{.dtype = json["dtype"].integer(),
                  .requiresGrad = json["requires_grad"].truth(),
                  .strided = json["layout"].integer() == kStridedLayout,
                  .offset = readSymInt(json["storage_offset"])};
  for (const Json& size : json["sizes"].items()) meta.sizes.push_back(readSymInt(size));
  for (const Json& stride : json["strides"].items()) meta.strides.push_back(readSymInt(stride));
  expect(meta.sizes.size() == meta.strides.size() && meta.sizes.size() <= kMaxRank,
         "the archive is malformed: a tensor needs one stride for each of at most 64 axes");
  return meta;
}

Graph readGraph(const Json& json);

// `tag` is a case of the schema's Argument, without its "as_".
Argument readArgument(StringRef tag, const Json& value) {
  using Kind = Argument::Kind;
  if (tag == "none") return {};
  if (tag == "name") return {.kind = Kind::Name, .text = value.text()};
  if (tag == "tensor") return readArgument("name", value["name"]);
  if (tag == "bool") return {.kind = Kind::Truth, .integer = value.truth() ? 1 : 0};
  if (tag == "float") return {.kind = Kind::Real, .real = value.real()};
  if (tag == "complex")
    return {.kind = Kind::Complex, .real = value["real"].real(), .imaginary = value["imag"].real()};
  if (tag == "string") return {.kind = Kind::Text, .text = value.text()};
  if (tag == "device") return readArgument("string", value["type"]);
  if (tag == "int" || tag == "scalar_type" || tag == "memory_format" || tag == "layout") {
    return {.kind = Kind::Integer, .integer = value.integer()};
  }
  if (tag == "graph") {
    return {.kind = Kind::Graph, .graph = std::make_shared<Graph>(readGraph(value["graph"]))};
  }
  if (tag.ends_with("s")) {
    Argument list{.kind = Kind::List};
    for (const Json& item : value.items()) {
      list.items.push_back(readArgument(tag == "int_lists" ? "ints" : tag.drop_back(), item));
    }
    return list;
  }
  if (tag.starts_with("sym_") || tag == "optional_tensor") {
    const Json inner = value.choice();
    return readArgument(StringRef(inner.name()).substr(3), inner);
  }
  return {.kind = Kind::Other, .text = tag.str()};
}

Argument readArgument(const Json& json) {
  const Json value = json.choice();
  return readArgument(StringRef(value.name()).substr(3), value);
}

// The stack is "key,path,class;key,path,class;...". Keys and paths have commas only in brackets.
std::string innermostModule(StringRef stack) {
  const StringRef frame = stack.substr(stack.rfind(';') + 1).rsplit(',').first;
  int depth = 0;
  for (auto [place, c] : llvm::enumerate(frame)) {
    if (c == '(') ++depth;
    if (c == ')') --depth;
    if (c == ',' && depth == 0) return frame.substr(place + 1).str();
  }
  return "";
}

Node readNode(const Json& json) {
  const std::string qualified = json["target"].text();
  StringRef target = qualified;
  target.consume_front("torch.ops.");
  Node node{.target = target.str()};
  for (const Json& input : json["inputs"].items()) {
    node.inputs.emplace_back(input["name"].text(), readArgument(input["arg"]));
  }
  for (const Json& item : json["outputs"].items()) {
    Argument output = readArgument(item);
    if (output.kind == Argument::Kind::List) {
      llvm::append_range(node.outputs, output.items);
    } else {
      node.outputs.push_back(std::move(output));
    }
  }
  const Json trace = json["metadata"]["stack_trace"];
  const Json modules = json["metadata"]["nn_module_stack"];
  if (!trace.isNull()) node.frames = readFrames(trace.text());
  if (const Frame* frame = usersFrame(node.frames)) node.source = {frame->file, frame->line};
  if (!modules.isNull()) {
    node.source.module = innermostModule(modules.text());
    node.modules = llvm::count(modules.text(), ';') + 1;
  }
  if (const Json custom = json["metadata"]["custom"];
      custom.isText() && StringRef(custom.text()).contains(kCheckpointKey)) {
    node.source.checkpoint =
        Json::parse(custom.text(), custom.name())[kCheckpointKey].optionalInteger().value_or(0);
  }
  return node;
}

Graph readGraph(const Json& json) {
  Graph graph;
  for (const Json& item : json["inputs"].items()) graph.inputs.push_back(readArgument(item));
  for (const Json& item : json["outputs"].items()) graph.outputs.push_back(readArgument(item));
  const auto nodes = json["nodes"].items();
  graph.nodes.reserve(nodes.size());
  for (const Json& item : nodes) graph.nodes.push_back(readNode(item));
  for (const Json& field : json["tensor_values"].fields()) {
    graph.tensors.emplace(field.name(), readMeta(field));
  }
  for (const Json& field : json["sym_int_values"].fields()) {
    graph.integers.emplace(field.name(), readSymInt(field));
  }
  return graph;
}

// ------------------------------------------------------------------------------------ signature

// The keys of a dict, or the fields of a record; nothing for a list. `records` has the fields of
// named tuples. Other containers keep their keys in a context, which is JSON within a string.
std::vector<std::string> readKeys(const Json& tree, const Json& records) {
  std::vector<std::string> keys;
  auto add = [&](const Json& list) {
    for (const Json& key : list.items()) {
      keys.push_back(key.isText() ? key.text() : std::to_string(key.integer()));
    }
  };
  try {
    const Json context = tree["context"];
    if (tree["type"].text() == kNamedTuple) {
      add(records[context.text()]["field_names"]);
    } else if (!context.isText()) {
      add(context["dict_context"]);
    } else {
      const Json list = Json::parse(context.text(), "context");
      // A dataclass lists the fields that are present, then those that are None.
      add(!list.items().empty() && list.items()[0].isList() ? list.items()[0] : list);
    }
  } catch (const ProgramError&) {
    // A registered class may have any context. Its leaves then go by position.
    return {};
  }
  return keys;
}

void addLeaves(const Json& tree, const Json& records, Path& path, std::vector<Path>& leaves) {
  if (tree["type"].isNull()) {
    leaves.push_back(path);
    return;
  }
  const std::vector<std::string> keys = readKeys(tree, records);
  const auto children = tree["children_spec"].items();
  const bool tuple = tree["type"].text() == kNamedTuple;
  for (size_t i = 0; i < children.size(); ++i) {
    path.push_back({keys.size() == children.size() ? keys[i] : "", i, tuple});
    addLeaves(children[static_cast<ptrdiff_t>(i)], records, path, leaves);
    path.pop_back();
  }
}

std::vector<Path> readLeaves(const Json& spec, const Json& records) {
  const auto parts = Json::parse(spec.text(), spec.name()).items();
  expect(parts.size() == 2, "the archive is malformed: " + spec.name() + " is not a tree");
  Path path;
  std::vector<Path> leaves;
  addLeaves(parts[1], records, path, leaves);
  return leaves;
}

InputSpec readInputSpec(const Json& spec) {
  using Kind = InputSpec::Kind;
  const StringRef tag = spec.name();
  if (tag == "user_input" || tag == "constant_input") return {};
  if (tag == "parameter") return {Kind::Parameter, spec["parameter_name"].text()};
  if (tag == "tensor_constant") return {Kind::Constant, spec["tensor_constant_name"].text()};
  expect(tag == "buffer", "the program takes an input of kind '" + tag + "', which is unsupported");
  return {spec["persistent"].truth() ? Kind::Buffer : Kind::Constant, spec["buffer_name"].text()};
}

OutputSpec readOutputSpec(const Json& spec) {
  using Kind = OutputSpec::Kind;
  const StringRef tag = spec.name();
  if (tag == "user_output") return {};
  if (tag == "buffer_mutation") return {Kind::StateMutation, spec["buffer_name"].text()};
  if (tag == "parameter_mutation") {
    return {Kind::StateMutation, spec["parameter_name"].text()};
  }
  expect(tag == "user_input_mutation",
         "the program has an output of kind '" + tag + "'; export the forward pass alone");
  return {Kind::InputMutation, spec["user_input_name"].text()};
}

template <typename Spec>
void assignPaths(std::vector<Spec>& specs, const std::vector<Path>& leaves) {
  auto users = llvm::make_filter_range(specs, [](Spec& s) { return s.kind == Spec::Kind::User; });
  for (auto [spec, path] : llvm::zip(users, leaves)) spec.path = path;
}

void readSignature(const Json& module, ExportedProgram& program) {
  const Json signature = module["signature"];
  for (const Json& spec : signature["input_specs"].items()) {
    program.inputs.push_back(readInputSpec(spec.choice()));
  }
  for (const Json& spec : signature["output_specs"].items()) {
    program.outputs.push_back(readOutputSpec(spec.choice()));
  }
  const auto calls = module["module_call_graph"].items();
  expect(program.inputs.size() == program.graph.inputs.size() &&
             program.outputs.size() == program.graph.outputs.size() && !calls.empty(),
         "the archive is malformed: its signature does not match its graph");

  const Json call = calls[0]["signature"];
  const Json records = module["treespec_namedtuple_fields"];
  const Json names = call["forward_arg_names"];
  std::vector<Json> arguments;
  if (!names.isNull()) std::ranges::copy(names.items(), std::back_inserter(arguments));
  // The inputs are a pair: the positional arguments, and the keyword arguments.
  std::vector<Path> leaves = readLeaves(call["in_spec"], records);
  for (Path& path : leaves) {
    expect(path.size() >= 2, "the archive is malformed: in_spec is not a pair of containers");
    path.erase(path.begin());
    if (path[0].key.empty() && path[0].index < arguments.size()) {
      path[0].key = arguments[path[0].index].text();
    }
  }
  assignPaths(program.inputs, leaves);
  assignPaths(program.outputs, readLeaves(call["out_spec"], records));
}

std::map<std::string, Payload> readPayloads(const Archive& archive, const std::string& model,
                                            const std::string& kind) {
  const std::string folder = "data/" + kind + "/";
  const std::string name = folder + model + "_" + kind + "_config.json";
  std::map<std::string, Payload> payloads;
  for (const Json& field : Json::parse(archive.read(name), name)["config"].fields()) {
    Payload& payload = payloads[field.name()];
    payload.entry = folder + field["path_name"].text();
    payload.pickled = field["use_pickle"].truth();
    payload.parameter = field["is_param"].truth();
    if (payload.pickled) continue;
    payload.meta = readMeta(field["tensor_meta"]);
    const Json device = field["tensor_meta"]["device"];
    payload.hollow = !device.isNull() && device["type"].text() == "meta";
    // PyTorch finds shared memory by its address, and so puts all such tensors in one entry.
    if (payload.hollow && !archive.contains(kAnnotationsEntry)) payload.entry += field.name();
  }
  return payloads;
}

ExportedProgram readProgram(const Json& root) {
  const int64_t version = root["schema_version"]["major"].integer();
  expect(version == kSchemaVersion, "its schema has version " + llvm::Twine(version) +
                                        ", and this release reads version " +
                                        llvm::Twine(kSchemaVersion) + ", as PyTorch 2.10 writes");

  const Json module = root["graph_module"];
  ExportedProgram program{.graph = readGraph(module["graph"])};
  readSignature(module, program);
  for (const Json& range : root["range_constraints"].fields()) {
    program.ranges[range.name()] = {range["min_val"].optionalInteger(),
                                    range["max_val"].optionalInteger()};
  }
  if (const Json guards = root["guards_code"]; !guards.isNull()) {
    for (const Json& guard : guards.items()) program.guards.push_back(guard.text());
  }
  return program;
}

// ---------------------------------------------------------------------------------- annotations

Annotations readAnnotations(const Json& json) {
  Annotations annotations;
  for (const Json& guard : json["guards"].items()) {
    annotations.guards.push_back(
        {guard["condition"].text(),
         {guard["file"].text(), static_cast<unsigned>(guard["line"].integer())},
         guard["branch"].truth()});
  }
  for (const Json& axis : json["batch_axes"].fields())
    annotations.batchAxes[axis.name()] = axis.optionalInteger();
  const Json trainer = json["trainer"];
  if (trainer.isNull()) return annotations;
  annotations.ofTrainer = true;
  for (const Json& name : trainer["averaged"].items()) annotations.averaged.emplace(name.text());
  annotations.keepsOutputs = trainer["keeps_outputs"].truth();
  annotations.round = trainer["round"].optionalInteger();
  return annotations;
}

Update::Input readUpdateInput(const Json& json) {
  using Kind = Update::Input::Kind;
  const auto kind = llvm::StringSwitch<std::optional<Kind>>(json["kind"].text())
                        .Case("parameter", Kind::Parameter)
                        .Case("gradient", Kind::Gradient)
                        .Case("reached", Kind::Reached)
                        .Case("optimizer", Kind::Optimizer)
                        .Case("hyperparameter", Kind::Hyperparameter)
                        .Default(std::nullopt);
  if (!kind)
    throw ProgramError("the archive is malformed: its update has an input of no known kind");
  return {*kind, json["state"].text(), json["entry"].isNull() ? "" : json["entry"].text(),
          json["fill"].isNull() ? 0 : json["fill"].real()};
}

Update readUpdate(const Json& json) {
  Update update{readGraph(json["graph"])};
  for (const Json& input : json["inputs"].items()) update.inputs.push_back(readUpdateInput(input));
  for (const Json& output : json["outputs"].items()) update.outputs.emplace_back(output.text());
  expect(update.inputs.size() == update.graph.inputs.size() &&
             update.outputs.size() == update.graph.outputs.size(),
         "the archive is malformed: its update does not match its graph");
  return update;
}

void addAnnotations(const Archive& archive, Programs& programs) {
  const Json root = Json::parse(archive.read(kAnnotationsEntry), kAnnotationsEntry);
  expect(root["version"].integer() <= kAnnotationsVersion,
         "it was written by a later release of Lockstep");
  programs.main.annotations = readAnnotations(root);
  if (const Json refusal = root["evaluation_refusal"]; !refusal.isNull())
    programs.evaluationRefusal = refusal.text();
  if (const Json update = root["update"]; !update.isNull()) programs.update = readUpdate(update);
  if (const Json evaluation = root["evaluation"]; !evaluation.isNull()) {
    ExportedProgram& program = programs.evaluation.emplace(readProgram(evaluation["program"]));
    program.annotations = readAnnotations(evaluation);
    program.weights = programs.main.weights;
    program.constants = programs.main.constants;
  }
}

}  // namespace

Programs readPrograms(const Archive& archive) {
  const std::vector<std::string> models = archive.models();
  expect(models.size() == 1, "it holds several programs (" + llvm::join(models, ", ") +
                                 "); save each with torch.export.save");
  const std::string name = "models/" + models[0] + ".json";
  Programs programs{readProgram(Json::parse(archive.read(name), name))};
  programs.main.weights = readPayloads(archive, models[0], "weights");
  programs.main.constants = readPayloads(archive, models[0], "constants");
  if (archive.contains(kAnnotationsEntry)) addAnnotations(archive, programs);
  return programs;
}

}  // namespace lockstep::pt2
