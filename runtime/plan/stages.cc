#include "runtime/plan/stages.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;

// As the plan states it, so 0 for an axis that it lacks.
int StatedExtent(const plan::Program& program, MeshAxis axis) {
  const plan::Mesh* mesh = program.mesh();
  if (axis == MeshAxis::Data) return 1;
  if (mesh == nullptr) return 0;
  if (axis == MeshAxis::Pipeline) return static_cast<int>(SpanOf(mesh->stages()).size());
  return static_cast<int>(axis == MeshAxis::Tensor ? mesh->tensor() : mesh->context());
}

}  // namespace

bool HasAxis(const plan::Program& program, MeshAxis axis) {
  return StatedExtent(program, axis) != 0;
}

bool HasMesh(const plan::Program& program) {
  return HasAxis(program, MeshAxis::Tensor) || HasAxis(program, MeshAxis::Context) ||
         HasAxis(program, MeshAxis::Pipeline);
}

MeshShape CompiledMesh(const plan::Program& program) {
  const auto extent = [&](MeshAxis axis) { return std::max(1, StatedExtent(program, axis)); };
  return {.tensor = extent(MeshAxis::Tensor),
          .context = extent(MeshAxis::Context),
          .pipeline = extent(MeshAxis::Pipeline)};
}

std::string NameOf(MeshAxis axis) { return absl::AsciiStrToLower(plan::EnumNameMeshAxis(axis)); }

std::string FormatReplica(const MeshShape& mesh) {
  std::string text;
  for (const MeshAxis axis : {MeshAxis::Tensor, MeshAxis::Context, MeshAxis::Pipeline}) {
    if (mesh.Extent(axis) > 1)
      absl::StrAppend(&text, text.empty() ? "" : ",", NameOf(axis), "=", mesh.Extent(axis));
  }
  return text.empty() ? "none" : text;
}

CommandRange CommandsOfStage(const plan::Program& program, int stage) {
  const uint32_t commands = program.commands()->size();
  if (!HasAxis(program, MeshAxis::Pipeline)) return {0, commands};
  const std::span<const uint32_t> firsts = SpanOf(program.mesh()->stages());
  return {firsts[stage], stage + 1 < std::ssize(firsts) ? firsts[stage + 1] : commands};
}

}  // namespace lockstep::runtime
