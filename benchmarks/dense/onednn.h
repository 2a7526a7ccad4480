// oneDNN's primitives, with all made beforehand that does not depend on the addresses.

#ifndef BENCHMARKS_DENSE_ONEDNN_H_
#define BENCHMARKS_DENSE_ONEDNN_H_

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "benchmarks/dense/arena.h"
#include "oneapi/dnnl/dnnl.hpp"

namespace lockstep::benchmarks {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
inline constexpr auto kFloat = dnnl::memory::data_type::f32;

const dnnl::engine& Engine();

// These let a primitive take its scratchpad from the arena.
dnnl::primitive_attr Attributes();

// One thread at a time may run it.
class Primitive {
 public:
  // `arguments` are DNNL_ARG_ values.
  Primitive(const dnnl::primitive_desc_base& description, std::initializer_list<int> arguments,
            Arena& arena);

  [[nodiscard]] const std::string& name() const { return name_; }

  // In the order of the arguments.
  void operator()(std::initializer_list<float*> addresses) const;

 private:
  std::string name_;
  dnnl::primitive primitive_;
  dnnl::stream stream_{Engine()};
  std::vector<dnnl::memory> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
};

Primitive Reorder(const Layout& from, const Layout& to, Arena& arena);

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_ONEDNN_H_
