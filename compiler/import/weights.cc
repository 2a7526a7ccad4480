#include "compiler/import/weights.h"

#include "ops/core/shape_inference.h"

namespace lockstep::pt2 {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 48;
// A stride of 0 lets a tiny storage stand for any size.
constexpr int64_t kMaxExpandedBytes = int64_t{1} << 30;

int64_t literal(const SymInt& size) {
  const int64_t value = size.expression.empty() ? size.hint.value_or(-1) : -1;
  expect(value >= 0 && value <= kMaxElements, "its sizes, strides or offset are out of range");
  return value;
}

int64_t times(int64_t a, int64_t b) {
  expect(b == 0 || a <= kMaxElements / b, "its sizes or strides are out of range");
  return a * b;
}

// Visits the first byte of each element, in row-major order.
void forEachElement(const StoredView& view, llvm::function_ref<void(int64_t)> visit) {
  std::vector<int64_t> index(view.sizes.size());
  int64_t place = view.offset;
  for (int64_t element = 0; element < view.elements; ++element) {
    visit(place * view.width);
    for (size_t axis = index.size(); axis-- > 0;) {
      place += view.strides[axis];
      if (++index[axis] < view.sizes[axis]) break;
      place -= view.strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

bool isRowMajor(const StoredView& view) {
  int64_t expected = 1;
  for (size_t axis = view.sizes.size(); axis-- > 0;) {
    if (view.sizes[axis] != 1 && view.strides[axis] != expected) return false;
    expected *= view.sizes[axis];
  }
  return true;
}

}  // namespace

StoredView::StoredView(const Payload& payload, int64_t width)
    : entry(payload.entry),
      dtype(payload.meta.dtype),
      width(width),
      offset(literal(payload.meta.offset)) {
  int64_t last = offset;
  for (auto [size, stride] : llvm::zip(payload.meta.sizes, payload.meta.strides)) {
    sizes.push_back(literal(size));
    strides.push_back(literal(stride));
    elements = times(elements, sizes.back());
    last += times(std::max<int64_t>(sizes.back() - 1, 0), strides.back());
  }
  if (elements > 0) end = last + 1;
}

bool overlap(const StoredView& a, const StoredView& b) {
  if (a.entry != b.entry || a.end * a.width <= b.offset * b.width ||
      b.end * b.width <= a.offset * a.width) {
    return false;
  }
  // Blocks of columns interleave without touching.
  std::vector<bool> used(std::max(a.end * a.width, b.end * b.width));
  forEachElement(a, [&](int64_t byte) { std::fill_n(used.begin() + byte, a.width, true); });
  bool shared = false;
  forEachElement(b, [&](int64_t byte) {
    for (int64_t i = 0; i < b.width; ++i) shared |= used[byte + i];
  });
  return shared;
}

Bytes rowMajor(const StoredView& view, const std::shared_ptr<const std::string>& storage) {
  if (view.elements == 0) return {};
  expect(!storage->empty(), "it has no data; was it a fake tensor?");
  expect(view.end * view.width <= std::ssize(*storage),
         "it reaches beyond the " + llvm::Twine(storage->size()) + " bytes of its storage");
  const int64_t bytes = view.elements * view.width;
  if (isRowMajor(view)) {
    return {std::as_bytes(std::span(*storage)).subspan(view.offset * view.width, bytes), storage};
  }
  expect(bytes <= std::max(std::ssize(*storage), kMaxExpandedBytes),
         "it repeats its storage to more than 1 GiB");
  auto copy = std::make_shared<std::string>();
  copy->reserve(bytes);
  forEachElement(view, [&](int64_t byte) { copy->append(*storage, byte, view.width); });
  return {std::as_bytes(std::span(*copy)), copy};
}

}  // namespace lockstep::pt2
