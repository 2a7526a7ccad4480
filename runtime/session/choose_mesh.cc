#include "runtime/session/choose_mesh.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/stages.h"

namespace lockstep::runtime {
namespace {

using plan::MeshAxis;

absl::Status Resize(const plan::Program& program, MeshAxis axis, int size, MeshShape& mesh) {
  if (axis == MeshAxis::Data)
    return Invalid("--mesh cannot set the data axis, which takes the devices that are left");
  if (size == mesh.Extent(axis)) return absl::OkStatus();
  const std::string remedy = absl::StrCat("; compile it with --mesh ", NameOf(axis), "=", size);
  if (!HasAxis(program, axis)) return Invalid("the plan has no ", NameOf(axis), " axis", remedy);
  if (axis == MeshAxis::Pipeline) {
    return Invalid("the plan was cut into ", CountOf(mesh.pipeline, "stage"),
                   ", which only the compiler can change", remedy);
  }
  (axis == MeshAxis::Tensor ? mesh.tensor : mesh.context) = size;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MeshShape> ChooseMesh(const plan::Program& program, std::string_view sizes) {
  MeshShape mesh = CompiledMesh(program);
  if (sizes.empty()) return mesh;
  std::set<MeshAxis> given;
  for (const std::string_view entry : absl::StrSplit(sizes, ',')) {
    const std::pair<std::string_view, std::string_view> sides =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    const auto& axes = plan::EnumValuesMeshAxis();
    const MeshAxis* axis = std::ranges::find(axes, absl::StripAsciiWhitespace(sides.first), NameOf);
    int size = 0;
    if (axis == std::end(axes) || !absl::SimpleAtoi(sides.second, &size) || size < 1 ||
        size > kLongestAxis) {
      return Invalid("--mesh needs a list such as tensor=3,context=2, with sizes from 1 to ",
                     kLongestAxis, ", not ", Quoted(entry));
    }
    if (!given.insert(*axis).second) return Invalid("--mesh names ", NameOf(*axis), " twice");
    LOCKSTEP_RETURN_IF_ERROR(Resize(program, *axis, size, mesh));
  }
  return mesh;
}

}  // namespace lockstep::runtime
