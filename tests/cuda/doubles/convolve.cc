#include "tests/cuda/doubles/convolve.h"
#include <algorithm>

namespace lockstep::doubles {
namespace {

// For each tap of the filter and then each place of the output, the place of the input, or -1.
Longs Sources(const Window& window, const Longs& input, const Longs& filter, const Longs& output) {
  const Longs taps(filter.begin() + 2, filter.end());
  const Longs places(output.begin() + 2, output.end());
  Longs both = taps;
  both.insert(both.end(), places.begin(), places.end());
  Longs sources(Array(both).values.size());
  for (size_t axis = 0; axis < taps.size(); ++axis) {
    const int64_t extent = input[axis + 2];
    const int64_t reach = (taps[axis] - 1) * window.dilations[axis] + 1;
    Require(
        places[axis] ==
            (extent + window.before[axis] + window.after[axis] - reach) / window.strides[axis] + 1,
        CUDA_ERROR_INVALID_VALUE, "the convolution's sizes do not fit together");
    Longs steps(both.size());
    steps[axis] = window.dilations[axis];
    steps[taps.size() + axis] = window.strides[axis];
    const Longs padded = Offsets(both, steps);
    for (size_t i = 0; i < sources.size(); ++i) {
      const int64_t at = padded[i] - window.before[axis];
      sources[i] = sources[i] < 0 || at < 0 || at >= extent ? -1 : sources[i] * extent + at;
    }
  }
  return sources;
}

std::vector<float> Transpose(const float* matrix, int64_t rows, int64_t columns) {
  std::vector<float> out(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) out[i % columns * rows + i / columns] = matrix[i];
  return out;
}

}  // namespace

void Convolve(const Window& window, std::span<Array, 3> arrays, size_t wanted) {
  const Longs& input = arrays[0].shape;
  const Longs& filter = arrays[1].shape;
  const Longs& output = arrays[2].shape;
  const int64_t groups = input[1] / filter[1];
  Require(input[0] == output[0] && output[1] == filter[0] && groups * filter[1] == input[1] &&
              filter[0] % groups == 0,
          CUDA_ERROR_INVALID_VALUE, "the convolution's channels do not fit together");
  const Longs sources = Sources(window, input, filter, output);
  // Each group of each image is a product: [m, n] = [m, k] times the [k, n] unfolded input.
  const int64_t m = filter[0] / groups;
  const int64_t n = std::ssize(arrays[2].values) / (output[0] * output[1]);
  const int64_t k = std::ssize(arrays[1].values) / filter[0];
  const int64_t area = std::ssize(arrays[0].values) / (input[0] * input[1]);
  for (int64_t part = 0; part < input[0] * groups; ++part) {
    float* image = &arrays[0].values[part * filter[1] * area];
    float* weights = &arrays[1].values[part % groups * m * k];
    float* out = &arrays[2].values[part * m * n];
    std::vector<float> unfolded(k * n);
    if (wanted == 0) AddProduct(Transpose(weights, m, k).data(), out, unfolded.data(), k, n, m);
    float* cell = unfolded.data();
    for (int64_t channel = 0; channel < filter[1]; ++channel, image += area) {
      for (const int64_t source : sources) {
        if (source >= 0 && wanted == 0) image[source] += *cell;
        if (source >= 0 && wanted != 0) *cell = image[source];
        ++cell;
      }
    }
    if (wanted == 1) AddProduct(out, Transpose(unfolded.data(), k, n).data(), weights, m, k, n);
    if (wanted == 2) AddProduct(weights, unfolded.data(), out, m, n, k);
  }
}

}  // namespace lockstep::doubles
