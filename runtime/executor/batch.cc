#include "runtime/executor/batch.h"

#include "runtime/backends/host_view.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/io/convert.h"
#include "runtime/plan/access.h"
#include "runtime/plan/dtype.h"

namespace lockstep::runtime {
namespace {

constexpr std::string_view kFixedAxis = "lockstep/fixed-axis";

std::string NameOf(const plan::Input& input) { return "input " + Quoted(TextOf(input.name())); }

std::vector<std::string> InputNames(const plan::Program& program) {
  std::vector<std::string> names;
  for (const plan::Input* input : *program.inputs()) names.push_back(input->name()->str());
  return names;
}

template <typename... Parts>
absl::Status Misshapen(const plan::Input& input, const TensorView& tensor, const Parts&... parts) {
  return Invalid(NameOf(input), " has shape ", FormatShape(tensor.shape), ", but the plan wants ",
                 FormatExtents(*input.shape()), parts...);
}

absl::Status ConvertInto(TensorSet& set, const plan::Input& input, const TensorView& tensor) {
  const absl::StatusOr<HostView> host = HostView::Of(tensor);
  if (!host.ok()) return WithContext(NameOf(input), host.status());
  absl::StatusOr<Tensor> converted = Convert(host->view(), input.dtype());
  if (!converted.ok()) return WithContext(NameOf(input), converted.status());
  set.Keep(input.name()->str(), *std::move(converted));
  return absl::OkStatus();
}

absl::StatusOr<int64_t> RowsIn(const plan::Program& program, const TensorMap& tensors,
                               bool may_be_empty) {
  const plan::Input* first = nullptr;
  int64_t rows = 1;
  for (const plan::Input* input : *program.inputs()) {
    const auto found = tensors.find(input->name()->str());
    if (found == tensors.end()) {
      return Invalid(NameOf(*input), " is missing: the data has ", QuotedList(NamesOf(tensors)),
                     ", and the plan wants ", QuotedList(InputNames(program)));
    }
    const TensorView& tensor = found->second;
    if (tensor.shape.size() != input->shape()->size()) {
      return Misshapen(*input, tensor, ", which has another number of axes");
    }
    if (DenseBytes(ByteWidth(tensor.dtype), tensor.shape) != std::ssize(tensor.bytes)) {
      return Invalid(NameOf(*input), " does not have the bytes that its shape calls for");
    }
    if (input->batch_axis() < 0) continue;
    const int64_t own_rows = tensor.shape[input->batch_axis()];
    if (first == nullptr) {
      first = input;
      rows = own_rows;
    } else if (own_rows != rows) {
      return Invalid(NameOf(*first), " has ", CountOf(rows, "row"), ", but ", NameOf(*input),
                     " has ", FormatCount(own_rows), "; if one of them does not hold the batch's ",
                     "rows, compile with --batch-axis INPUT=none");
    }
  }
  if (rows == 0 && !may_be_empty) {
    return Invalid("the batch is empty: ", NameOf(*first), " has no rows");
  }
  return rows;
}

}  // namespace

absl::StatusOr<int64_t> CountRows(const plan::Program& program, const TensorMap& tensors) {
  return RowsIn(program, tensors, /*may_be_empty=*/false);
}

absl::Status ConvertInputs(const plan::Program& program, TensorSet& batch) {
  for (const plan::Input* input : *program.inputs()) {
    const auto found = batch.tensors.find(input->name()->str());
    if (found != batch.tensors.end() && found->second.dtype != input->dtype()) {
      LOCKSTEP_RETURN_IF_ERROR(ConvertInto(batch, *input, found->second));
    }
  }
  return absl::OkStatus();
}

BoundBatch::BoundBatch(const plan::Program& program, const MeshShape& mesh)
    : program_(program),
      names_(InputNames(program)),
      inputs_(names_.size()),
      symbols_(program.symbols()->size()),
      sizes_(program, {0, {1, mesh.tensor, mesh.context, mesh.pipeline}}) {}

absl::Status BoundBatch::Bind(const TensorMap& tensors, const std::optional<BatchPart>& part) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t held, RowsIn(program_, tensors, part.has_value()));
  if (part && part->own.count != held) {
    return Invalid("the inputs have ", CountOf(held, "row"), ", not ", part->own.count);
  }
  rows_ = part ? part->total : held;
  first_row_ = part ? part->own.first : 0;
  for (size_t i = 0; i < inputs_.size(); ++i) inputs_[i] = &tensors.at(names_[i]);
  for (uint32_t i = 0; i < symbols_.size(); ++i) {
    const plan::Symbol& symbol = *program_.symbols()->Get(i);
    if (symbol.kind() == plan::SymbolKind::Input) {
      symbols_[i] = WholeExtent(*program_.inputs()->Get(symbol.input()), *inputs_[symbol.input()],
                                symbol.axis());
    }
  }
  LOCKSTEP_RETURN_IF_ERROR(sizes_.Bind(symbols_, {0, rows_}));

  converted_ = {};
  for (uint32_t i = 0; i < inputs_.size(); ++i) {
    const plan::Input& input = *program_.inputs()->Get(i);
    LOCKSTEP_RETURN_IF_ERROR(CheckShape(input, *inputs_[i]));
    if (inputs_[i]->dtype == input.dtype()) continue;
    LOCKSTEP_RETURN_IF_ERROR(ConvertInto(converted_, input, *inputs_[i]));
    inputs_[i] = &converted_.tensors.at(names_[i]);
  }
  for (const plan::Condition* condition : *program_.conditions()) {
    LOCKSTEP_RETURN_IF_ERROR(sizes_.Require(*condition));
  }
  return absl::OkStatus();
}

int64_t BoundBatch::WholeExtent(const plan::Input& input, const TensorView& tensor,
                                uint32_t axis) const {
  return std::cmp_equal(axis, input.batch_axis()) ? rows_ : tensor.shape[axis];
}

absl::Status BoundBatch::CheckShape(const plan::Input& input, const TensorView& tensor) const {
  for (uint32_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const uint32_t size = input.shape()->Get(axis)->size();
    const int64_t extent = WholeExtent(input, tensor, axis);
    if (extent == sizes_[size]) continue;
    if (extent != tensor.shape[axis]) {
      return Invalid("the processes' batches have ", CountOf(extent, "row"),
                     " together, but the plan wants ", sizes_[size], " in ", NameOf(input));
    }
    const std::vector<uint32_t> symbols = SymbolsIn(program_, size);
    if (symbols.empty()) {
      absl::Status status =
          Misshapen(input, tensor, ": the size of axis ", axis, " was fixed at export");
      status.SetPayload(kFixedAxis, {});
      return status;
    }
    const plan::Symbol& symbol = *program_.symbols()->Get(symbols[0]);
    const std::string origin = symbols.size() == 1 && symbol.kind() == plan::SymbolKind::Input
                                   ? absl::StrCat(" (axis ", symbol.axis(), " of input ",
                                                  Quoted(names_[symbol.input()]), ")")
                                   : "";
    return Misshapen(input, tensor, ": axis ", axis, " must be ", sizes_[size], ", because ",
                     sizes_.DescribeSymbols(size), origin);
  }
  return absl::OkStatus();
}

bool IsFixedAxisError(const absl::Status& status) {
  return status.GetPayload(kFixedAxis).has_value();
}

}  // namespace lockstep::runtime
