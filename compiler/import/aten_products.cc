// Matrix products, einsum and convolutions.

#include "compiler/import/arithmetic.h"
#include "compiler/import/axes.h"
#include "compiler/import/op_table.h"
#include "llvm/ADT/StringExtras.h"
#include "ops/contractions.h"
#include "ops/padding.h"
#include "ops/pointwise.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

using llvm::StringRef;

// ------------------------------------------------------------------------------------- matrices

// As torch.matmul, where either may be a vector.
Tensor multiply(const Tensor& a, const Tensor& b) {
  if (b.rank() == 1) return squeeze(multiply(a, unsqueeze(b, 1)), -1);
  return a.rank() == 1 ? squeeze(matmul(unsqueeze(a, 0), b), -2) : matmul(a, b);
}

// beta*self + alpha*product. A beta of 0 hides even a NaN.
Tensor addProduct(Call& c, Tensor product) {
  if (c.real("alpha", 1) != 1) product = product * c.operand("alpha");
  if (c.real("beta", 1) == 0) return withZeroGradient(product, c.self());
  return product + (c.real("beta", 1) == 1 ? c.first() : c.first() * c.operand("beta"));
}

Tensor lastTwoMultiplied(Call& c) { return multiply(c.tensor(c.nameAt(1)), c.tensor(c.nameAt(2))); }

Tensor plusBias(Call& c, const Tensor& x) { return c.has("bias") ? x + c.tensor("bias") : x; }

// --------------------------------------------------------------------------------------- einsum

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

// From left to right.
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

struct Equation {
  llvm::SmallVector<Axes> inputs;
  Axes output;
};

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

// With one operand and nothing to sum, it is a view.
Tensor einsumOf(Call& c, const std::string& text, const Tensors& operands) {
  const Equation equation = readEquation(text, operands);
  const Tensor result = einsum(operands, equation.inputs, equation.output);
  auto isKept = [&](int64_t label) { return llvm::is_contained(equation.output, label); };
  return operands.size() == 1 && llvm::all_of(equation.inputs[0], isKept) ? result
                                                                          : c.inOwnMemory(result);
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

// Each axis of `a` is followed by that of `b`, and the two merge.
Tensor kronecker(const Tensor& a, const Tensor& b) {
  Shape outer;
  Shape inner;
  Shape merged;
  for (int64_t axis = -std::max(a.rank(), b.rank()); axis < 0; ++axis) {
    auto extent = [&](const Tensor& x) { return axis >= -x.rank() ? x.dim(axis) : Size(1); };
    outer.append({extent(a), 1});
    inner.append({1, extent(b)});
    merged.push_back(extent(a) * extent(b));
  }
  return reshape(reshape(a, outer) * reshape(b, inner), merged);
}

Tensor cross(Call& c) {
  const Shape shape = broadcastShape(c.self().shape(), c.tensor("other").shape());
  const int64_t axis = c.integer("dim", -1);
  auto part = [&](StringRef name, int64_t i) {
    return slice(broadcastTo(c.operand(name), shape), axis, i % 3, 1);
  };
  Tensors parts;
  for (int64_t i = 1; i <= 3; ++i) {
    parts.push_back(part("self", i) * part("other", i + 1) -
                    part("self", i + 1) * part("other", i));
  }
  return concatenate(parts, axis);
}

// ---------------------------------------------------------------------------------- convolution

Tensor convolve(Call& c, bool transposed) {
  const Tensor filter = c.tensor("weight");
  const int64_t places = filter.rank() - 2;
  supportOnly(c.element().isF32(), "in any type but float32");
  supportOnly(filter.elements().isConstant(),
              "with a filter whose shape changes from step to step");
  expect(places >= 1, "the filter has too few axes");
  const bool batched = c.self().rank() == filter.rank();
  Tensor x = batched ? c.self() : unsqueeze(c.self(), 0);

  const bool named = c["padding"].kind == Object::Kind::Text;
  ConvolutionWindow window{c.integers("stride", places, 1),
                           named ? Axes(places, 0) : c.integers("padding", places, 0),
                           c.integers("dilation", places, 1), c.integer("groups", 1)};
  const Axes extra = c.integers("output_padding", places, 0);
  Shape extents;
  for (int64_t i = 0; i < places; ++i) {
    const Size reach = (filter.dim(i + 2) - 1) * window.dilations[i];
    if (named && c.text("padding") == "same") {
      // An odd total has its extra place at the end.
      window.padding[i] = floorDiv(reach, 2).offset();
      x = pad(x, i + 2, 0, x.dim(i + 2) + mod(reach, 2));
    }
    // Output padding of a whole stride or more stands for further inputs of 0.
    const Size last = (x.dim(i + 2) - 1) * window.strides[i];
    extents.push_back(last + reach + 1 + extra[i] - 2 * window.padding[i]);
    if (transposed) {
      c.context().require(lessEqual(1, extents.back()),
                          "the padding of a transposed convolution must leave a result");
      x = pad(x, i + 2, 0, x.dim(i + 2) + floorDiv(extra[i], window.strides[i]));
    }
  }

  x = transposed ? transposedConvolution(x, filter, extents, window)
                 : convolution(x, filter, window);
  if (c.has("bias")) x = moveAxis(moveAxis(x, 1, -1) + c.tensor("bias"), -1, 1);
  return batched ? x : squeeze(x, 0);
}

}  // namespace

void addProductRules(OpTable& table) {
  table.add("matmul linalg_matmul mm bmm mv dot vdot",
            [](Call& c) { return multiply(c.self(), c.tensor(c.nameAt(1))); });
  table.add("linear", [](Call& c) {
    const Tensor weight = c.tensor("weight");
    return plusBias(c, multiply(c.self(), swapAxes(weight, 0, -1)));
  });
  table.add("addmm addmv baddbmm", [](Call& c) { return addProduct(c, lastTwoMultiplied(c)); });
  table.add("addbmm", [](Call& c) { return addProduct(c, sum(lastTwoMultiplied(c), 0)); });
  table.add("outer ger", [](Call& c) { return unsqueeze(c.first(), 1) * c.operand("vec2"); });
  table.add("addr", [](Call& c) {
    return addProduct(c, unsqueeze(c.operand("vec1"), 1) * c.operand("vec2"));
  });
  table.add("linalg_vecdot",
            [](Call& c) { return sum(c.operand("x") * c.operand("y"), c.integer("dim", -1)); });
  table.add("linalg_cross", cross);
  table.add("kron", [](Call& c) { return kronecker(c.first(), c.operand("other")); });

  table.addView("einsum",
                [](Call& c) { return einsumOf(c, c.text("equation"), c.tensors("tensors")); });
  table.add("tensordot", [](Call& c) {
    return tensorDot(c.self(), c.tensor("other"), c.integers("dims_self"),
                     c.integers("dims_other"));
  });
  table.add("inner", [](Call& c) {
    const Axes last = c.self().rank() > 0 && c.tensor("other").rank() > 0 ? Axes{-1} : Axes();
    return tensorDot(c.first(), c.operand("other"), last, last);
  });
  table.add("bilinear", [](Call& c) {
    return plusBias(c, einsumOf(c, "...i,oij,...j->...o",
                                {c.tensor("input1"), c.tensor("weight"), c.tensor("input2")}));
  });

  table.add("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding",
            [](Call& c) { return convolve(c, false); });
  table.add("conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
            [](Call& c) { return convolve(c, true); });
  table.add("convolution _convolution", [](Call& c) { return convolve(c, c.flag("transposed")); });
}

}  // namespace lockstep::pt2
