#include "benchmarks/dense/onednn.h"

#include "absl/strings/str_format.h"
#include "benchmarks/dense/library.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::benchmarks {
namespace {

Method Sgemm(const Product& p) {
  return {
      "dnnl_sgemm", [p](float* a, float* b, float* c) {
        dnnl::error::wrap_c_api(
            dnnl_sgemm(p.a.transposed() ? 'T' : 'N', p.b.transposed() ? 'T' : 'N', p.m, p.n, p.k, 1,
                       a, p.a.leading(), b, p.b.leading(), p.accumulate ? 1 : 0, c, p.c_row),
            "dnnl_sgemm failed");
      }};
}

class OneDnn final : public Library {
 public:
  [[nodiscard]] Column column() const override { return kOneDnn; }

  [[nodiscard]] std::string version() const override {
    const dnnl::version_t& v = *dnnl::version();
    return absl::StrFormat("oneDNN %d.%d.%d", v.major, v.minor, v.patch);
  }

  std::optional<Method> Prepare(const Product& p, Way way, int threads,
                                Arena& arena) const override {
    if (way == Way::kOlder) return Sgemm(p);
    const runtime::LibraryThreads limit(threads);
    dnnl::primitive_attr attributes = Attributes();
    if (p.accumulate) {
      dnnl::post_ops sum;
      sum.append_sum();
      attributes.set_post_ops(sum);
    }
    const Layout given({p.k, p.n}, kFloat, {p.b.row, p.b.column});
    const dnnl::matmul::primitive_desc description(
        Engine(), Layout({p.m, p.k}, kFloat, {p.a.row, p.a.column}),
        way == Way::kPlain ? given : Layout({p.k, p.n}, kFloat, Tag::any),
        Layout({p.m, p.n}, kFloat, {p.c_row, 1}), attributes);
    const Layout preferred = description.weights_desc();
    if (way == Way::kRepacked && preferred == given) return std::nullopt;
    const Primitive matmul(description, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}, arena);
    if (way == Way::kPlain)
      return Method{matmul.name(), [matmul](float* a, float* b, float* c) { matmul({a, b, c}); }};
    return Method{matmul.name() + (way == Way::kRepacked ? " + reorder" : " on packed weights"),
                  [matmul, way, reorder = Reorder(given, preferred, arena),
                   packed = arena.Bytes(preferred.get_size()),
                   ready = false](float* a, float* b, float* c) mutable {
                    if (!std::exchange(ready, way == Way::kPackedOnce)) reorder({b, packed});
                    matmul({a, packed, c});
                  }};
  }
};

}  // namespace

const dnnl::engine& Engine() {
  static const auto& engine = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

dnnl::primitive_attr Attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

Primitive::Primitive(const dnnl::primitive_desc_base& description,
                     std::initializer_list<int> arguments, Arena& arena)
    : name_(description.impl_info_str()), primitive_(description.get()) {
  const auto add = [&](int argument, float* address) {
    memories_.emplace_back(description.query_md(dnnl::query::exec_arg_md, argument), Engine(),
                           address);
    arguments_.push_back({argument, memories_.back().get()});
  };
  for (const int argument : arguments) add(argument, nullptr);
  if (const size_t bytes = description.scratchpad_desc().get_size(); bytes > 0)
    add(DNNL_ARG_SCRATCHPAD, arena.Bytes(bytes));
}

void Primitive::operator()(std::initializer_list<float*> addresses) const {
  auto memory = memories_.begin();
  for (float* address : addresses) (memory++)->set_data_handle(address);
  // The C++ interface would build a hash map in every call.
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive_.get(), stream_.get(), static_cast<int>(arguments_.size()),
                             arguments_.data()),
      "a primitive failed");
}

Primitive Reorder(const Layout& from, const Layout& to, Arena& arena) {
  return {dnnl::reorder::primitive_desc(Engine(), from, Engine(), to, Attributes()),
          {DNNL_ARG_FROM, DNNL_ARG_TO},
          arena};
}

std::unique_ptr<Library> OpenOneDnn(bool avx2) {
  if (avx2 && dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2) != dnnl::status::success)
    throw std::runtime_error("oneDNN could not be limited to AVX2");
  return std::make_unique<OneDnn>();
}

}  // namespace lockstep::benchmarks
