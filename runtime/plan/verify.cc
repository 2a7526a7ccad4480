#include "runtime/plan/verify.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <optional>
#include <span>
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/share.h"
#include "runtime/plan/stages.h"
#include "runtime/plan/verify_mesh.h"

namespace lockstep::runtime {
namespace {

// Remembers the first broken rule and carries on, so no method follows an index that it has not
// seen to be in range.
class Verifier {
 public:
  Verifier(const plan::Program& program, int64_t weights_bytes)
      : program_(program),
        weights_bytes_(weights_bytes),
        stages_(CompiledMesh(program).pipeline),
        buffers_(program.buffers()->size()) {}

  absl::Status Run() {
    Enum(program_.target()->backend(), "back end");
    Each("symbol", program_.symbols());
    Each("size", program_.sizes());
    Each("condition", program_.conditions());
    Each("buffer", program_.buffers());
    Each("input", program_.inputs());
    Each("state", program_.states());
    Each("kernel", program_.kernels());
    Each("check", program_.checks());
    Each("output", program_.outputs());
    const std::vector<Role> at_start = buffers_;
    for (stage_ = 0; stage_ < stages_ && error_.ok(); ++stage_) {
      buffers_ = at_start;
      LOCKSTEP_RETURN_IF_ERROR(VerifyStage());
    }
    if (!error_.ok()) return error_;
    if (program_.training() &&
        (program_.outputs()->empty() || !IsScalar(program_, *program_.outputs()->Get(0)))) {
      return Invalid("it trains, but its first output is not a scalar loss");
    }
    return absl::OkStatus();
  }

 private:
  enum class Role : uint8_t { kDead, kLive, kInput, kState, kOtherStage, kOutput };

  struct Body {
    std::set<uint32_t> held;  // the buffers that its own command goes on using
    bool awaits_otherwise = false;
    bool repeats = false;
    bool turned = false;
    std::vector<Role> before;  // `buffers_` where it began
  };

  absl::Status VerifyStage() {
    for (const plan::State* state : *program_.states()) {
      if (state->stage() >= 0 && state->stage() != stage_)
        buffers_[state->buffer()] = Role::kOtherStage;
    }
    committed_ = false;
    part_ = "command";
    const CommandRange range = CommandsOfStage(program_, stage_);
    for (index_ = range.first; index_ < range.end && error_.ok(); ++index_)
      Verify(*program_.commands()->Get(index_));

    part_ = "output";
    for (index_ = 0; index_ < program_.outputs()->size(); ++index_) {
      const uint32_t buffer = program_.outputs()->Get(index_)->buffer();
      if (Use(buffer)) buffers_[buffer] = Role::kOutput;
    }
    part_ = "buffer";
    for (index_ = 0; index_ < buffers_.size(); ++index_) {
      Expect(buffers_[index_] != Role::kLive, "it is never freed");
    }
    absl::Status status = error_;
    if (!committed_) status.Update(Invalid("it has no Commit"));
    if (!bodies_.empty()) status.Update(Invalid("a loop or a branch has no End"));
    return stages_ > 1 ? WithContext(absl::StrCat("stage ", stage_), status) : status;
  }

  template <typename... Parts>
  bool Expect(bool holds, const Parts&... complaint) {
    if (!holds && error_.ok()) error_ = Invalid(part_, " ", index_, ": ", complaint...);
    return holds;
  }

  template <typename List>
  void Each(std::string_view part, const List* list) {
    part_ = part;
    for (index_ = 0; index_ < list->size() && error_.ok(); ++index_) Verify(*list->Get(index_));
  }

  template <typename E>
  void Enum(E value, std::string_view what) {
    Expect(value <= E::MAX, "unknown ", what, " ", static_cast<int>(value));
  }

  bool Index(int64_t index, int64_t count, std::string_view what) {
    return Expect(index >= 0 && index < count, what, " ", index, " is out of range");
  }

  void Size(int64_t size) { Index(size, program_.sizes()->size(), "size"); }

  void Sizes(const flatbuffers::Vector<uint32_t>* sizes) {
    for (const uint32_t size : *sizes) Size(size);
  }

  void Shape(const Extents& shape, int batch_axis) {
    for (const plan::Extent* extent : shape) Size(extent->size());
    if (batch_axis != -1) Index(batch_axis, shape.size(), "batch axis");
  }

  void Unique(std::set<std::string_view>& names, std::string_view name) {
    Expect(names.insert(name).second, "the name ", Quoted(name), " is taken");
  }

  bool Exists(uint32_t buffer) { return Index(buffer, std::ssize(buffers_), "buffer"); }

  void Claim(uint32_t buffer, Role role) {
    if (!Exists(buffer)) return;
    Expect(buffers_[buffer] == Role::kDead, "buffer ", buffer, " is already in use");
    buffers_[buffer] = role;
  }

  bool Use(uint32_t buffer) {
    return Exists(buffer) &&
           Expect(buffers_[buffer] != Role::kDead, "buffer ", buffer, " is not allocated") &&
           Expect(buffers_[buffer] != Role::kOtherStage, "buffer ", buffer,
                  " is a state of another stage");
  }

  void Write(uint32_t buffer) {
    if (!Use(buffer)) return;
    Expect(buffers_[buffer] != Role::kInput, "it writes to an input");
    Expect(buffers_[buffer] != Role::kState || committed_, "it writes to a state before Commit");
  }

  void Verify(const plan::Symbol& symbol) {
    Enum(symbol.kind(), "kind");
    Enum(symbol.over(), "axis");
    Expect(!symbol.ragged() || symbol.kind() == plan::SymbolKind::Input,
           "it is ragged but is not an input's extent");
    if (symbol.kind() == plan::SymbolKind::Input &&
        Index(symbol.input(), program_.inputs()->size(), "input")) {
      Index(symbol.axis(), program_.inputs()->Get(symbol.input())->shape()->size(), "axis");
    }
  }

  void Verify(const plan::SizeNode& node) {
    Enum(node.op(), "operation");
    if (node.op() == plan::SizeOp::Symbol) {
      Index(node.a(), program_.symbols()->size(), "symbol");
    } else if (node.op() != plan::SizeOp::Constant) {
      Expect(std::min(node.a(), node.b()) >= 0 && std::max(node.a(), node.b()) < index_,
             "its operands do not come before it");
    }
  }

  void Verify(const plan::Condition& condition) { Size(condition.holds()); }

  void Verify(const plan::Buffer& buffer) {
    Size(buffer.bytes());
    Enum(buffer.use(), "use");
  }

  void Verify(const plan::Kernel& kernel) {
    if (program_.target()->backend() != plan::Backend::Cuda) return;
    Expect(kernel.threads() >= 1 && kernel.threads() <= 1024, "its block size is impossible");
    Expect(kernel.words() >= 1 && kernel.words() <= 512, "its parameter size is impossible");
  }

  void Verify(const plan::Input& input) {
    Unique(input_names_, TextOf(input.name()));
    Enum(input.dtype(), "element type");
    Shape(*input.shape(), input.batch_axis());
    Claim(input.buffer(), Role::kInput);
  }

  void Verify(const plan::State& state) {
    Enum(state.kind(), "kind");
    Enum(state.dtype(), "element type");
    Claim(state.buffer(), Role::kState);
    if (IsWeight(state)) {
      Expect(!state.names()->empty(), "it has no name");
      for (const flatbuffers::String* name : *state.names()) Unique(weight_names_, TextOf(name));
    }
    Expect(DenseBytes(ByteWidth(state.dtype()), SpanOf(state.shape())).has_value(),
           "its shape is impossible");
    const int64_t bytes = BytesOf(state);
    Expect(
        state.offset() == -1 || (state.offset() >= 0 && state.offset() <= weights_bytes_ - bytes),
        "its initial value lies outside the file");
    if (state.kind() == plan::StateKind::Step || state.kind() == plan::StateKind::Seed) {
      Expect(state.dtype() == plan::DType::I64 && bytes == 8, "it must be an int64 scalar");
    }
    Expect(!state.sharded() || state.kind() == plan::StateKind::Parameter ||
               state.kind() == plan::StateKind::Optimizer,
           "a state of its kind cannot be sharded");
    Expect(state.stage() < stages_ && DivisionOf(state).Suits(bytes / ByteWidth(state.dtype())) &&
               (state.rows() == 0 || HasAxis(program_, plan::MeshAxis::Tensor)),
           "its division does not suit its shape or the mesh");
    Expect(state.kind() != plan::StateKind::Step || !IsDivided(state),
           "every rank must hold the count of steps");
  }

  void Verify(const plan::Check& check) {
    Size(check.lower());
    Size(check.upper());
  }

  void Verify(const plan::Output& output) {
    Unique(output_names_, TextOf(output.name()));
    Enum(output.dtype(), "element type");
    Shape(*output.shape(), output.batch_axis());
    if (output.local_extent() != -1) {
      Size(output.local_extent());
      Expect(output.batch_axis() != -1, "it is split but has no batch axis");
    }
  }

  void Verify(const plan::Command& command) {
    Expect(bodies_.empty() || !command.action_as_Commit(), "it cannot be repeated");
    switch (command.action_type()) {
      case plan::Action::Allocate:
        return Claim(command.action_as_Allocate()->buffer(), Role::kLive);
      case plan::Action::Free:
        return Verify(*command.action_as_Free());
      case plan::Action::Launch:
        return Verify(*command.action_as_Launch());
      case plan::Action::MatMul:
        return Verify(*command.action_as_MatMul());
      case plan::Action::Convolution:
        return Verify(*command.action_as_Convolution());
      case plan::Action::Copy:
        Use(command.action_as_Copy()->from());
        return Write(command.action_as_Copy()->to());
      case plan::Action::AllReduce:
        return Verify(*command.action_as_AllReduce());
      case plan::Action::AllGather:
        return Verify(*command.action_as_AllGather());
      case plan::Action::ReduceScatter:
        return Verify(*command.action_as_ReduceScatter());
      case plan::Action::Halo:
        return Verify(*command.action_as_Halo());
      case plan::Action::AllToAll:
        return Verify(*command.action_as_AllToAll());
      case plan::Action::Send:
        Use(command.action_as_Send()->buffer());
        return Peer(command.action_as_Send()->stage());
      case plan::Action::Receive:
        Write(command.action_as_Receive()->buffer());
        return Peer(command.action_as_Receive()->stage());
      case plan::Action::Turn:
        Expect(InOutermostRepeat() && !std::exchange(bodies_[0].turned, true),
               "it is not the one Turn of an outermost Repeat");
        return;
      case plan::Action::ReadSize:
        return Verify(*command.action_as_ReadSize());
      case plan::Action::Require:
        Expect(!committed_, "it requires a condition after Commit");
        return Verify(*command.action_as_Require()->condition());
      case plan::Action::Guard:
        Expect(!committed_, "it is a guard after Commit");
        Use(command.action_as_Guard()->buffer());
        return;
      case plan::Action::Commit:
        Expect(!committed_, "it is a second Commit");
        committed_ = true;
        return;
      case plan::Action::Assign:
        return Verify(*command.action_as_Assign());
      case plan::Action::Attention:
        return Verify(*command.action_as_Attention());
      case plan::Action::Routine:
        return Verify(*command.action_as_Routine());
      case plan::Action::Repeat:
        return Verify(*command.action_as_Repeat());
      case plan::Action::Scan:
        return Verify(*command.action_as_Scan());
      case plan::Action::While:
        return Open({.held = {command.action_as_While()->buffer()}});
      case plan::Action::Branch:
        Use(command.action_as_Branch()->buffer());
        return Open({.awaits_otherwise = true});
      case plan::Action::Otherwise:
        Close(/*by_otherwise=*/true);
        return Open({});
      case plan::Action::End:
        return Close(/*by_otherwise=*/false);
      case plan::Action::NONE:
        break;
    }
    Expect(false, "this release does not know its action; upgrade Lockstep");
  }

  void Verify(const plan::Free& free) {
    if (!Use(free.buffer())) return;
    Expect(buffers_[free.buffer()] == Role::kLive, "it frees an input or a state");
    for (const Body& body : bodies_)
      Expect(!body.held.contains(free.buffer()), "it frees a buffer that its loop holds");
    buffers_[free.buffer()] = Role::kDead;
  }

  void Verify(const plan::Launch& launch) {
    if (Index(launch.kernel(), program_.kernels()->size(), "kernel") &&
        program_.target()->backend() == plan::Backend::Cuda) {
      Expect(launch.sizes()->size() + launch.buffers()->size() <
                 program_.kernels()->Get(launch.kernel())->words(),
             "its arguments do not fit its kernel's parameter");
    }
    for (const uint32_t buffer : *launch.buffers()) Use(buffer);
    Sizes(launch.sizes());
    Size(launch.work_items());
    Size(launch.cost());
    if (launch.bytes() != -1) Size(launch.bytes());
    for (const uint32_t check : SpanOf(launch.checks())) {
      Index(check, program_.checks()->size(), "check");
      Expect(!committed_, "it checks the data after Commit");
    }
  }

  void Verify(const plan::Strided& operand, size_t axes) {
    Use(operand.buffer());
    Size(operand.offset());
    Sizes(operand.strides());
    Expect(operand.strides()->size() == axes, "an operand does not have one stride for each axis");
  }

  void Verify(const plan::Attention& attention) {
    Enum(attention.dtype(), "element type");
    for (const uint32_t size : {attention.batch(), attention.heads(), attention.queries(),
                                attention.keys(), attention.width()}) {
      Size(size);
    }
    for (const plan::Strided* operand : {attention.query(), attention.key(), attention.value()}) {
      Verify(*operand, 4);
    }
    if (attention.bias() != -1) {
      Use(attention.bias());
      Size(attention.bias_batch());
      Size(attention.bias_heads());
    }
    for (const int32_t buffer : {attention.spans(), attention.query_segments(),
                                 attention.key_segments(), attention.streams()}) {
      if (buffer != -1) Use(buffer);
    }
    Expect(attention.group() >= 1, "its group has no heads");
    Expect((attention.query_segments() == -1) == (attention.key_segments() == -1),
           "it has segments for only one of its queries and keys");
    Expect(attention.dropout() >= 0 && attention.dropout() < 1 &&
               (attention.dropout() == 0) == (attention.streams() == -1),
           "its dropout has no rate below 1, or no streams");
    const std::span<const uint32_t> gradients = SpanOf(attention.gradients());
    if (gradients.empty()) {
      Write(attention.out());
      Write(attention.statistics());
    } else if (Expect(gradients.size() == 4 ||
                          (gradients.size() == 2 && attention.queries() == attention.keys()),
                      "it has the wrong number of gradients")) {
      for (const uint32_t buffer : {attention.out(), attention.statistics(), gradients[0]}) {
        Use(buffer);
      }
      for (const uint32_t buffer : gradients.subspan(1)) Write(buffer);
    }
  }

  void Verify(const plan::MatMul& matmul) {
    Enum(matmul.dtype(), "element type");
    Sizes(matmul.batch());
    for (const uint32_t size : {matmul.m(), matmul.n(), matmul.k()}) Size(size);
    for (const plan::Strided* operand : {matmul.a(), matmul.b()}) {
      Verify(*operand, matmul.batch()->size() + 2);
    }
    if (matmul.bias() != -1) Use(matmul.bias());
    Expect(!matmul.relu() || matmul.bias() != -1, "it has a ReLU but no bias");
    Enum(matmul.epilogue(), "epilogue");
    const bool epilogue = matmul.epilogue() != plan::Epilogue::None;
    const bool adds = matmul.addend() != -1;
    if (adds) Use(matmul.addend());
    Expect(!adds || matmul.wide(), "it has an addend but no float32 result");
    if (epilogue) {
      if (Use(matmul.auxiliary()) && matmul.epilogue() != plan::Epilogue::GeluGradient)
        Write(matmul.auxiliary());
      Expect(!adds && (matmul.bias() != -1) == (matmul.epilogue() == plan::Epilogue::Gelu),
             "its epilogue does not go with its bias or its addend");
    }
    Expect(epilogue || matmul.auxiliary() == -1, "it has an auxiliary buffer but no epilogue");
    Expect(!(matmul.wide() || epilogue) || (program_.target()->backend() == plan::Backend::Cuda &&
                                            matmul.batch()->size() == 0 && !matmul.relu()),
           "only a plain product on a GPU has a wide result or an epilogue");
    Expect(!matmul.packed() || (program_.target()->backend() == plan::Backend::Cpu &&
                                matmul.batch()->size() == 0 && matmul.dtype() == plan::DType::F32),
           "only a float32 product of two matrices on a CPU has a packed operand");
    Write(matmul.out());
  }

  void Verify(const plan::Routine& routine) {
    Enum(routine.kind(), "kind");
    Expect(routine.dtype() == plan::DType::F32 || routine.dtype() == plan::DType::F64,
           "a routine takes only float32 and float64");
    for (const uint32_t size : {routine.batch(), routine.rows(), routine.columns()}) Size(size);
    for (const uint32_t buffer : *routine.operands()) Use(buffer);
    for (const uint32_t buffer : *routine.results()) Write(buffer);
  }

  void Verify(const plan::Convolution& convolution) {
    using Kind = plan::ConvolutionKind;
    Enum(convolution.kind(), "kind");
    Enum(convolution.dtype(), "element type");
    for (const uint32_t buffer :
         {convolution.input(), convolution.filter(), convolution.output()}) {
      Use(buffer);
    }
    Write(convolution.kind() == Kind::Forward         ? convolution.output()
          : convolution.kind() == Kind::InputGradient ? convolution.input()
                                                      : convolution.filter());
    const size_t axes = convolution.strides()->size();
    Expect(axes >= 1 && axes <= 3, "it does not have 1 to 3 spatial axes");
    for (const auto* shape :
         {convolution.input_shape(), convolution.filter_shape(), convolution.output_shape()}) {
      Sizes(shape);
      Expect(shape->size() == axes + 2, "a shape has the wrong number of axes");
    }
    const auto at_least = [&](const flatbuffers::Vector<int64_t>* values, int64_t least) {
      return values->size() == axes &&
             std::ranges::all_of(SpanOf(values), [&](int64_t value) { return value >= least; });
    };
    Expect(at_least(convolution.strides(), 1) && at_least(convolution.dilations(), 1) &&
               at_least(convolution.padding(), 0) && convolution.groups() >= 0,
           "its strides, padding, dilations or groups are impossible");
  }

  void Group(plan::MeshAxis axis) {
    Expect(axis < plan::MeshAxis::Pipeline && HasAxis(program_, axis),
           "the mesh has no groups along its axis");
  }

  [[nodiscard]] bool InOutermostRepeat() const { return bodies_.size() == 1 && bodies_[0].repeats; }

  void Peer(uint32_t stage) {
    Index(stage, stages_, "stage");
    Expect(std::cmp_not_equal(stage, stage_), "it names its own stage");
    Expect(!committed_, "it passes a tensor between stages after Commit");
    Expect(bodies_.empty() || InOutermostRepeat(),
           "it passes a tensor between stages in a body that is no outermost Repeat's");
  }

  void Verify(const plan::Halo& halo) {
    Group(halo.over());
    Use(halo.from());
    Write(halo.to());
    for (const uint32_t size :
         {halo.outer(), halo.rows(), halo.unit(), halo.start(), halo.stride(), halo.count()}) {
      Size(size);
    }
  }

  void Verify(const plan::AllToAll& exchange) {
    Group(exchange.over());
    Use(exchange.from());
    Write(exchange.to());
    for (const uint32_t size : {exchange.rows(), exchange.columns(), exchange.unit()}) Size(size);
  }

  void Verify(const plan::AllReduce& reduce) {
    Group(reduce.over());
    for (const plan::Reduced* part : *reduce.parts()) {
      Write(part->buffer());
      Enum(part->dtype(), "element type");
      Enum(part->reduction(), "reduction");
    }
  }

  void Verify(const plan::AllGather& gather) {
    Group(gather.over());
    if (gather.unit() != -1) Size(gather.unit());
    Use(gather.from());
    Write(gather.to());
    Size(gather.outer());
    Size(gather.piece());
    Enum(gather.dtype(), "element type");
  }

  void Verify(const plan::ReduceScatter& scatter) {
    Group(scatter.over());
    if (scatter.unit() != -1) Size(scatter.unit());
    Use(scatter.from());
    Write(scatter.to());
    Size(scatter.outer());
    Size(scatter.piece());
    Expect(scatter.dtype() <= plan::DType::MAX && scatter.reduction() <= plan::Reduction::MAX,
           "it has an unknown type or reduction");
  }

  void Set(uint32_t symbol) {
    if (Index(symbol, program_.symbols()->size(), "symbol")) {
      Expect(program_.symbols()->Get(symbol)->kind() == plan::SymbolKind::Data,
             "it sets a symbol that is not a Data symbol");
    }
  }

  void Verify(const plan::ReadSize& read) {
    Use(read.buffer());
    Set(read.symbol());
    if (read.bound() != -1) Size(read.bound());
  }

  void Verify(const plan::Repeat& repeat) {
    Size(repeat.rows());
    Size(repeat.step());
    Set(repeat.offset());
    Set(repeat.count());
    Open({.repeats = true});
  }

  void Verify(const plan::Scan& scan) {
    Size(scan.length());
    Body body;
    for (const plan::Slice* slice : *scan.writes()) Write(slice->stack());
    for (const auto* slices : {scan.reads(), scan.writes()}) {
      for (const plan::Slice* slice : *slices) {
        body.held.insert(slice->stack());
        Expect(Use(slice->buffer()) && buffers_[slice->buffer()] == Role::kLive &&
                   body.held.insert(slice->buffer()).second,
               "a slice has no buffer of its own");
      }
    }
    Open(std::move(body));
  }

  void Open(Body body) {
    for (const uint32_t buffer : body.held) Use(buffer);
    body.before = buffers_;
    if (Expect(bodies_.size() < kDeepestBody, "it is nested too deeply"))
      bodies_.push_back(std::move(body));
  }

  void Close(bool by_otherwise) {
    Expect(!bodies_.empty() && bodies_.back().before == buffers_ &&
               bodies_.back().awaits_otherwise == by_otherwise,
           "it ends no body that frees what it allocates");
    if (!bodies_.empty()) bodies_.pop_back();
  }

  void Verify(const plan::Assign& assign) {
    Expect(!committed_, "it may fail on the data after Commit");
    Use(assign.cost());
    Use(assign.count());
    Write(assign.out());
    for (const uint32_t size : {assign.rows(), assign.targets(), assign.queries()}) Size(size);
  }

  const plan::Program& program_;
  const int64_t weights_bytes_;
  const int stages_;
  int stage_ = 0;  // whose commands these are
  std::vector<Role> buffers_;
  std::set<std::string_view> input_names_;
  std::set<std::string_view> weight_names_;
  std::set<std::string_view> output_names_;
  bool committed_ = false;
  static constexpr size_t kDeepestBody = 16;
  std::vector<Body> bodies_;  // those that are open

  std::string_view part_ = "target";
  uint32_t index_ = 0;
  absl::Status error_;
};

}  // namespace

absl::Status VerifyProgram(const plan::Program& program, int64_t weights_bytes) {
  LOCKSTEP_RETURN_IF_ERROR(VerifyMesh(program));
  LOCKSTEP_RETURN_IF_ERROR(Verifier(program, weights_bytes).Run());
  return VerifyStagesAgree(program);
}

}  // namespace lockstep::runtime
