// What a step of a model computes, keeps and exchanges, measured once on its graph. From that, the
// memory and the time of any mesh are estimated without compiling it.

#ifndef COMPILER_DRIVER_MODEL_COSTS_H_
#define COMPILER_DRIVER_MODEL_COSTS_H_

#include <map>
#include <string>

#include "compiler/model.h"
#include "passes/recipe/recipe.h"

namespace lockstep::driver {

// An amount, with how finely the tensor axis can divide each part of it.
class Amount {
 public:
  // With 0 rows, every rank has all of it.
  void add(double amount, int64_t rows) { parts_[rows] += amount; }
  // On the fullest of so many ranks.
  double on(int64_t ranks) const;

 private:
  std::map<int64_t, double> parts_;
};

// Work is in multiply-adds and all else in bytes, for the whole batch.
struct ModelCosts {
  std::map<std::string, int64_t> sizes;  // by symbol, as given or else as in the example
  int64_t rows = 1;

  Amount weights, gradients, moments;
  Amount work, streamed;   // by the libraries, and by the other kernels
  double largestWork = 0;  // of one product with its gradients, which no cut between stages divides
  // What the backward pass reads of the forward pass: activations, and copies of weights.
  Amount kept, keptWeights;
  double tensorTraffic = 0;
  int64_t tensorCollectives = 0;

  // The repeated modules that hold most of the work, such as "layers.*". Empty if there are none.
  std::string blocks;
  int64_t blockCount = 0;
  Amount keptInBlocks, betweenBlocks, forwardOfBlocks;
};

// `sizes` are those that the user gave, and `rows` the batch's. Null after an error has been
// reported.
std::optional<ModelCosts> measureCosts(const Model& model, Recipe recipe,
                                       const std::map<std::string, int64_t>& sizes,
                                       std::optional<int64_t> rows);

}  // namespace lockstep::driver

#endif  // COMPILER_DRIVER_MODEL_COSTS_H_
