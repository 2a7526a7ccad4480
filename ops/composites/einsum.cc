#include "ops/composites/einsum.h"

#include <map>
#include "llvm/ADT/StringExtras.h"
#include "ops/contractions.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep {
namespace {

using llvm::StringRef;

// A tensor with a distinct label for each axis.
struct Labelled {
  Tensor tensor;
  Axes labels;

  bool has(int64_t label) const { return llvm::is_contained(labels, label); }
  int64_t axisOf(int64_t label) const { return llvm::find(labels, label) - labels.begin(); }
  Shape extents(const Axes& some) const {
    return llvm::map_to_vector<4>(some, [&](int64_t label) { return tensor.dim(axisOf(label)); });
  }
  Tensor ordered(const Axes& all) const {
    return transpose(tensor,
                     llvm::map_to_vector(all, [&](int64_t label) { return axisOf(label); }));
  }
};

using Needed = llvm::function_ref<bool(int64_t)>;

template <typename List>
List joined(List a, const List& b, const List& c = {}) {
  a.append(b);
  a.append(c);
  return a;
}

// Takes the diagonal where a label repeats. An axis of extent 1 is dropped, which broadcasts it.
Labelled label(Tensor x, Axes labels) {
  expect(std::ssize(labels) == x.rank(), "the subscripts do not match an operand's rank");
  for (int64_t axis = x.rank() - 1; axis >= 0; --axis) {
    if (x.dim(axis) != 1) continue;
    x = squeeze(x, axis);
    labels.erase(labels.begin() + axis);
  }
  for (int64_t axis = x.rank() - 1; axis > 0; --axis) {
    const int64_t first = llvm::find(labels, labels[axis]) - labels.begin();
    if (first == axis) continue;
    x = moveAxis(diagonal(x, first, axis, 0), -1, first);
    labels.erase(labels.begin() + axis);
  }
  return {x, labels};
}

Labelled sumUnneeded(const Labelled& x, Needed needed) {
  Axes axes;
  Axes labels;
  for (const int64_t label : x.labels) {
    needed(label) ? labels.push_back(label) : axes.push_back(x.axisOf(label));
  }
  return {sum(x.tensor, axes), labels};
}

// One matmul of [shared..., own, summed] and [shared..., summed, own].
Labelled contract(Labelled a, Labelled b, Needed needed) {
  a = sumUnneeded(a, [&](int64_t label) { return needed(label) || b.has(label); });
  b = sumUnneeded(b, [&](int64_t label) { return needed(label) || a.has(label); });
  Axes shared;
  Axes summed;
  Axes rows;
  Axes columns = b.labels;
  llvm::erase_if(columns, [&](int64_t label) { return a.has(label); });
  for (const int64_t label : a.labels) {
    (!b.has(label) ? rows : needed(label) ? shared : summed).push_back(label);
  }
  const Axes labels = joined(shared, rows, columns);
  const Tensor left = a.ordered(joined(shared, rows, summed));
  const Tensor right = b.ordered(joined(shared, summed, columns));
  if (summed.empty()) {
    const Shape spaced = joined(b.extents(shared), Shape(rows.size(), 1), b.extents(columns));
    return {reshape(left, joined(Shape(left.shape()), Shape(columns.size(), 1))) *
                reshape(right, spaced),
            labels};
  }
  auto matrices = [&](const Tensor& x, const Labelled& of, const Axes& down, const Axes& across) {
    return reshape(
        x, joined(of.extents(shared), {product(of.extents(down)), product(of.extents(across))}));
  };
  const Tensor result =
      matmul(matrices(left, a, rows, summed), matrices(right, b, summed, columns));
  return {reshape(result, joined(a.extents(shared), a.extents(rows), b.extents(columns))), labels};
}

// A letter's label is its code. The `unnamed` axes of an ellipsis count up to -1.
Axes readSubscripts(StringRef text, int64_t unnamed) {
  Axes labels;
  while (!text.empty()) {
    if (text.consume_front("...")) {
      labels.append(axisRange(-unnamed, 0));
    } else {
      labels.push_back(static_cast<unsigned char>(text.front()));
      text = text.drop_front();
    }
  }
  return labels;
}

}  // namespace

Equation readEquation(std::string equation, const Tensors& operands) {
  std::erase(equation, ' ');
  const auto [left, right] = StringRef(equation).split("->");
  llvm::SmallVector<StringRef> terms;
  left.split(terms, ',');
  llvm::SmallVector<Axes> inputs;
  std::map<int64_t, int> uses;
  int64_t unnamed = 0;
  for (auto [text, x] : llvm::zip(terms, operands)) {
    const int64_t own = x.rank() - std::ssize(readSubscripts(text, 0));
    unnamed = std::max(unnamed, own);
    inputs.push_back(readSubscripts(text, own));
    for (const int64_t label : inputs.back()) ++uses[label];
  }
  Axes output = readSubscripts(right, unnamed);
  if (!StringRef(equation).contains("->")) {
    for (const auto& [label, count] : uses) {
      if (label < 0 || count == 1) output.push_back(label);
    }
  }
  return {inputs, output};
}

Tensor einsum(const Tensors& operands, llvm::ArrayRef<Axes> inputs, const Axes& output) {
  expect(operands.size() == inputs.size(), "there must be subscripts for each operand");
  Labelled result = label(operands[0], inputs[0]);
  for (size_t i = 1; i < operands.size(); ++i) {
    result = contract(result, label(operands[i], inputs[i]), [&](int64_t label) {
      auto mentions = [&](const Axes& labels) { return llvm::is_contained(labels, label); };
      return mentions(output) || llvm::any_of(inputs.drop_front(i + 1), mentions);
    });
  }
  result = sumUnneeded(result, [&](int64_t label) { return llvm::is_contained(output, label); });
  for (const int64_t label : output) {
    if (!result.has(label)) result = {unsqueeze(result.tensor, -1), joined(result.labels, {label})};
  }
  return result.ordered(output);
}

Tensor tensorDot(const Tensor& a, const Tensor& b, const Axes& ofA, const Axes& ofB) {
  const Axes left = allAxes(a);
  Axes right = axisRange(a.rank(), a.rank() + b.rank());
  for (auto [i, j] : llvm::zip(ofA, ofB)) right[b.axis(j)] = a.axis(i);
  const Axes all = joined(left, right);
  Axes output = all;
  llvm::erase_if(output, [&](int64_t label) { return llvm::count(all, label) > 1; });
  return einsum({a, b}, {left, right}, output);
}

}  // namespace lockstep
