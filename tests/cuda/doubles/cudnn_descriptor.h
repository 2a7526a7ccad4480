// A descriptor of cuDNN's graph interface: a kind, and a list of values for each attribute.

#ifndef TESTS_CUDA_DOUBLES_CUDNN_DESCRIPTOR_H_
#define TESTS_CUDA_DOUBLES_CUDNN_DESCRIPTOR_H_

#include <cudnn.h>
#include <cstring>
#include "tests/cuda/doubles/arrays.h"

namespace lockstep::doubles {

struct Descriptor : Object {
  static constexpr std::string_view kName = "cuDNN descriptor";
  using Name = cudnnBackendAttributeName_t;

  struct Attribute {
    cudnnBackendAttributeType_t type;
    int64_t count = 0;
    std::vector<std::byte> bytes;
    std::vector<std::shared_ptr<const Descriptor>> descriptors;
  };

  [[nodiscard]] bool Has(Name name) const { return attributes.contains(name); }

  [[nodiscard]] const Attribute& At(Name name) const {
    Require(Has(name), CUDNN_STATUS_BAD_PARAM, "attribute ", name, " is not set");
    return attributes.at(name);
  }

  template <typename T>
  [[nodiscard]] std::vector<T> List(Name name) const {
    const Attribute& attribute = At(name);
    std::vector<T> values(attribute.count);
    Require(attribute.bytes.size() == values.size() * sizeof(T), CUDNN_STATUS_BAD_PARAM,
            "attribute ", name, " has another type");
    std::memcpy(static_cast<void*>(values.data()), attribute.bytes.data(), attribute.bytes.size());
    return values;
  }

  template <typename T>
  [[nodiscard]] T Value(Name name) const {
    return List<T>(name).at(0);
  }
  [[nodiscard]] bool Flag(Name name) const { return Has(name) && Value<char>(name) != 0; }
  [[nodiscard]] const Descriptor& Child(Name name) const { return *At(name).descriptors.at(0); }

  template <typename T>
  void Put(Name name, cudnnBackendAttributeType_t type, const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    attributes[name] = {type, std::ssize(values), {bytes.begin(), bytes.end()}};
  }

  cudnnBackendDescriptorType_t kind{};
  bool finalized = false;
  std::map<Name, Attribute> attributes;
};

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_CUDNN_DESCRIPTOR_H_
