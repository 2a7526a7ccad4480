#include "runtime/backends/cpu/onednn.h"

#include "runtime/memory/region_source.h"

namespace lockstep::runtime {

dnnl::primitive_attr StrictAttributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  attributes.set_deterministic(true);
  return attributes;
}

int64_t WorkspacePart(const dnnl::memory::desc& layout) {
  const auto bytes = static_cast<int64_t>(layout.get_size());
  return (bytes + kBlockAlignment - 1) / kBlockAlignment * kBlockAlignment;
}

BoundPrimitive::BoundPrimitive(const dnnl::primitive_desc_base& description,
                               std::initializer_list<std::pair<int, dnnl::memory::desc>> arguments)
    : description_(description), scratchpad_bytes_(WorkspacePart(description.scratchpad_desc())) {
  const dnnl::engine engine = description.get_engine();
  const auto add = [&](int name, const dnnl::memory::desc& layout) {
    memories_.emplace_back(layout, engine, /*handle=*/nullptr);
    arguments_.push_back({name, memories_.back().get()});
  };
  for (const auto& [name, layout] : arguments) add(name, layout);
  if (scratchpad_bytes_ > 0) add(DNNL_ARG_SCRATCHPAD, description.scratchpad_desc());
}

void BoundPrimitive::Run(const dnnl::stream& stream,
                         std::initializer_list<const std::byte*> addresses, std::byte* scratchpad) {
  if (!primitive_) primitive_ = dnnl::primitive(description_.get());
  auto memory = memories_.begin();
  for (const std::byte* address : addresses) {
    (memory++)->set_data_handle(const_cast<std::byte*>(address));
  }
  if (scratchpad_bytes_ > 0) memory->set_data_handle(scratchpad);
  // The C++ wrapper would build a hash map on every call.
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive_.get(), stream.get(), static_cast<int>(arguments_.size()),
                             arguments_.data()),
      "could not execute a primitive");
}

}  // namespace lockstep::runtime
