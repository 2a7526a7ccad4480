// Convolution and its two gradients, on dense arrays in PyTorch's order of axes.

#ifndef TESTS_CUDA_DOUBLES_CONVOLVE_H_
#define TESTS_CUDA_DOUBLES_CONVOLVE_H_

#include "tests/cuda/doubles/arrays.h"

namespace lockstep::doubles {

struct Window {
  Longs before, after, strides, dilations;
};

// Adds to whichever of input, filter and output `wanted` counts to, from the other two.
void Convolve(const Window& window, std::span<Array, 3> arrays, size_t wanted);

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_CONVOLVE_H_
