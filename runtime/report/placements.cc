#include "runtime/report/placements.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"
#include "runtime/plan/stages.h"
#include "runtime/report/inspect_commands.h"
#include "runtime/report/table.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;

// From the axis along which a rank's place changes slowest.
constexpr std::array kAxes = {MeshAxis::Data, MeshAxis::Pipeline, MeshAxis::Context,
                              MeshAxis::Tensor};

// A fused QKV weight is split by heads, which are units, in each of its three parts.
std::string DescribeRows(const plan::State& state) {
  const std::span<const int64_t> shape = SpanOf(state.shape());
  int64_t stride = 1;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0 && BytesOf(state) > 0; --axis) {
    const int64_t unit = state.inner() / stride;
    if (state.inner() % stride == 0 && shape[axis] % (state.rows() * unit) == 0) {
      const int64_t parts = shape[axis] / (state.rows() * unit);
      return absl::StrCat("split on axis ", axis,
                          unit > 1 ? absl::StrCat(" in units of ", unit) : "",
                          parts > 1 ? absl::StrCat(", in each of ", parts, " parts") : "");
    }
    stride *= shape[axis];
  }
  return absl::StrCat("split on axis 1 of [any, ", state.rows(), ", ", state.inner(), "]");
}

}  // namespace

std::string PlacementOf(const plan::State& state, MeshAxis axis) {
  if (axis == MeshAxis::Data && state.sharded()) return "sharded";
  if (axis == MeshAxis::Tensor && state.rows() > 0) return DescribeRows(state);
  if (axis == MeshAxis::Pipeline && state.stage() >= 0)
    return absl::StrCat("stage ", state.stage());
  return "replicated";
}

std::string DescribePlace(const MeshPlace& place) {
  std::string text;
  for (const MeshAxis axis : kAxes) {
    const auto [rank, ranks] = place.Along(axis);
    if (ranks > 1) absl::StrAppend(&text, text.empty() ? "" : ", ", NameOf(axis), " ", rank);
  }
  return text;
}

std::string DescribeMesh(const plan::Program& program, const MeshShape& mesh) {
  if (!HasMesh(program)) return "";
  Table table({"axis", ">ranks", ">compiled for"});
  for (const MeshAxis axis : kAxes) {
    if (!HasAxis(program, axis)) continue;
    const int compiled = CompiledMesh(program).Extent(axis);
    const bool resized = axis != MeshAxis::Data && compiled != mesh.Extent(axis);
    table.Add({NameOf(axis), FormatCount(mesh.Extent(axis)), resized ? FormatCount(compiled) : ""});
  }
  return absl::StrCat("\nMesh: ", CountOf(mesh.data, "replica"), " of ",
                      CountOf(mesh.replica_ranks(), "device"), "\n", table.Format());
}

std::string DescribeNotes(const plan::Program& program) {
  if (program.notes() == nullptr || program.notes()->empty()) return "";
  Table table({"source", "module", "note"});
  for (const plan::Note* note : *program.notes())
    table.Add({ShortLine(note->source()), ModuleOf(note->source()), note->text()->str()});
  return "\nNotes\n" + table.Format();
}

}  // namespace lockstep::runtime
