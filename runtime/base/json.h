// Writing JSON.

#ifndef RUNTIME_BASE_JSON_H_
#define RUNTIME_BASE_JSON_H_

#include <cmath>
#include <string>

#include "nlohmann/json.hpp"

namespace lockstep::runtime {

// Keeps its keys in the order in which they came. Finding one is a linear search.
using OrderedJson = nlohmann::ordered_json;

// Names come from users' files, so whatever is not UTF-8 becomes U+FFFD.
inline std::string JsonText(const OrderedJson& value) {
  return value.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

// JSON has no number for NaN and the infinities, so they become strings.
inline OrderedJson JsonNumber(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  return value;
}

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_JSON_H_
