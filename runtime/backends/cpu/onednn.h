// How the library calls use oneDNN.
//
// No primitive computes in a narrower type than its operands have, and each takes its scratchpad
// from the caller. oneDNN's C++ interface throws; its callers turn that into a status.

#ifndef RUNTIME_BACKENDS_CPU_ONEDNN_H_
#define RUNTIME_BACKENDS_CPU_ONEDNN_H_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "oneapi/dnnl/dnnl.hpp"

namespace lockstep::runtime {

// One for each device.
struct OneDnn {
  explicit OneDnn(int threads) : threads(threads) {}

  int threads;
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
};

dnnl::primitive_attr StrictAttributes();

// The size of a part of a workspace, rounded up so that the next part is aligned.
int64_t WorkspacePart(const dnnl::memory::desc& layout);

// A primitive whose arguments are described once, so that a run only sets their addresses. Its code
// is generated on the first run, which a dry run never reaches. One thread at a time may use it.
class BoundPrimitive {
 public:
  // `arguments` are DNNL_ARG_ values with their layouts, the scratchpad left out.
  BoundPrimitive(const dnnl::primitive_desc_base& description,
                 std::initializer_list<std::pair<int, dnnl::memory::desc>> arguments);

  [[nodiscard]] int64_t scratchpad_bytes() const { return scratchpad_bytes_; }
  [[nodiscard]] const char* algorithm() const { return description_.impl_info_str(); }

  // `addresses` are in the order of the arguments.
  void Run(const dnnl::stream& stream, std::initializer_list<const std::byte*> addresses,
           std::byte* scratchpad);

 private:
  dnnl::primitive_desc_base description_;
  dnnl::primitive primitive_;
  std::vector<dnnl::memory> memories_;  // the scratchpad is last
  std::vector<dnnl_exec_arg_t> arguments_;
  int64_t scratchpad_bytes_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_ONEDNN_H_
