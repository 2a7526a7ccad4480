#include "runtime/checkpoint/manifest_json.h"

#include <algorithm>
#include <stdexcept>

#include "nlohmann/json.hpp"
#include "runtime/plan/dtype.h"
#include "runtime/plan/stages.h"
#include "runtime/plan/version.h"

namespace lockstep::runtime {
namespace {

using Json = nlohmann::json;

// Leaves room to count on, and to add up the sources.
constexpr int64_t kMaxCount = int64_t{1} << 48;

void Expect(bool holds) {
  if (!holds) throw std::invalid_argument("malformed");
}

int64_t Count(const Json& object, const char* key, int64_t most = kMaxCount) {
  const auto count = object.at(key).get<int64_t>();
  Expect(count >= 0 && count <= most);
  return count;
}

// A float need not fit an integer. A callback of the parser could look for them, but with one it
// takes quadratic time.
void ExpectNoFloats(const Json& all) {
  for (std::vector<const Json*> pending = {&all}; !pending.empty();) {
    const Json& value = *pending.back();
    pending.pop_back();
    Expect(!value.is_number_float());
    if (!value.is_structured()) continue;
    for (const Json& item : value) pending.push_back(&item);
  }
}

template <typename Values, typename Spell>
auto Named(const Json& name, const Values& values, Spell spell) {
  const auto found = std::ranges::find(values, name.get<std::string>(), spell);
  Expect(found != std::end(values));
  return *found;
}

DataPosition ReadPosition(const Json& data) {
  DataPosition position{.shuffle = data.at("shuffle").get<bool>(),
                        .seed = data.at("seed").get<int64_t>(),
                        .epochs = Count(data, "epochs"),
                        .mendable = data.value("mendable", false)};
  for (const Json& source : data.at("sources")) {
    const int64_t items = Count(source, "items");
    position.sources.push_back(
        {source.at("files").get<bool>(), items, Count(source, "taken", items)});
    if (source.contains("fingerprint"))
      position.sources.back().fingerprint = source.at("fingerprint").get<uint64_t>();
  }
  Expect(!position.sources.empty());
  position.byte_order = data.value("byte_order", true);
  return position;
}

MeshShape ReadReplica(const Json& mesh) {
  const auto extent = [&](const char* axis) {
    const int64_t ranks = Count(mesh, axis, kLongestAxis);
    Expect(ranks >= 1);
    return static_cast<int>(ranks);
  };
  return {.tensor = extent("tensor"), .context = extent("context"), .pipeline = extent("pipeline")};
}

SavedState ReadState(const Json& entry, const MeshShape& replica) {
  SavedState state{
      .names = entry.at("names").get<std::vector<std::string>>(),
      .kind = Named(entry.at("kind"), plan::EnumValuesStateKind(), plan::EnumNameStateKind),
      .dtype = Named(entry.at("dtype"), plan::EnumValuesDType(), plan::EnumNameDType),
      .shape = entry.at("shape").get<std::vector<int64_t>>()};
  Expect(!state.names.empty() && DenseBytes(ByteWidth(state.dtype), state.shape).has_value());
  Division& division = state.division;
  if (entry.contains("stage"))
    division.stage = static_cast<int>(Count(entry, "stage", replica.pipeline - 1));
  if (entry.contains("rows")) {
    division.rows = Count(entry, "rows");
    division.inner = Count(entry, "inner");
  }
  Expect(division.Suits(*DenseBytes(1, state.shape)));
  return state;
}

}  // namespace

std::string ToJson(const Manifest& manifest) {
  Json sources = Json::array();
  for (const DataPosition::Source& source : manifest.data.sources) {
    sources.push_back({{"files", source.files}, {"items", source.items}, {"taken", source.taken}});
    if (source.fingerprint) sources.back()["fingerprint"] = *source.fingerprint;
  }
  const MeshShape& replica = manifest.replica;
  Json states = Json::array();
  for (const SavedState& state : manifest.states) {
    states.push_back({{"names", state.names},
                      {"kind", plan::EnumNameStateKind(state.kind)},
                      {"dtype", plan::EnumNameDType(state.dtype)},
                      {"shape", state.shape}});
    const Division& division = state.division;
    if (replica.pipeline > 1 && division.stage >= 0) states.back()["stage"] = division.stage;
    if (replica.tensor > 1 && division.rows > 0)
      states.back().update({{"rows", division.rows}, {"inner", division.inner}});
  }
  const Json data = {{"shuffle", manifest.data.shuffle},   {"byte_order", manifest.data.byte_order},
                     {"seed", manifest.data.seed},         {"epochs", manifest.data.epochs},
                     {"mendable", manifest.data.mendable}, {"sources", sources}};
  Json all = {{"producer", kVersion},
              {"run", manifest.run},
              {"step", manifest.step},
              {"data", data},
              {"states", states}};
  if (replica != MeshShape()) {
    all["mesh"] = {
        {"tensor", replica.tensor}, {"context", replica.context}, {"pipeline", replica.pipeline}};
  }
  return all.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::optional<Manifest> ManifestFromJson(std::string_view text) {
  try {
    const Json all = Json::parse(text);
    ExpectNoFloats(all);
    Manifest manifest{.run = all.at("run").get<std::string>(),
                      .step = Count(all, "step"),
                      .data = ReadPosition(all.at("data"))};
    if (all.contains("mesh")) manifest.replica = ReadReplica(all.at("mesh"));
    for (const Json& entry : all.at("states"))
      manifest.states.push_back(ReadState(entry, manifest.replica));
    return manifest;
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

}  // namespace lockstep::runtime
