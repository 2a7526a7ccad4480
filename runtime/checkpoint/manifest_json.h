// The text of a checkpoint's manifest.

#ifndef RUNTIME_CHECKPOINT_MANIFEST_JSON_H_
#define RUNTIME_CHECKPOINT_MANIFEST_JSON_H_

#include <optional>
#include <string>
#include <string_view>

#include "runtime/checkpoint/format.h"

namespace lockstep::runtime {

std::string ToJson(const Manifest& manifest);

// Nothing unless every count is possible and every shape valid. Unknown keys are ignored.
std::optional<Manifest> ManifestFromJson(std::string_view text);

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_MANIFEST_JSON_H_
