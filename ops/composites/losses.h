// Losses, for each element or row and not yet reduced. Classes lie on the last axis, and weights
// may be null.

#ifndef OPS_COMPOSITES_LOSSES_H_
#define OPS_COMPOSITES_LOSSES_H_

#include "ops/core/builder.h"

namespace lockstep {

struct WeightedLosses {
  Tensor losses;
  Tensor weights;  // by which a mean divides; 0 for a row that is ignored
};

// Of int64 labels. One that is out of range, and is not `ignored`, fails the step.
WeightedLosses negativeLogLikelihood(const Tensor& logProbabilities, const Tensor& labels,
                                     const Size& ignored, const Tensor& classWeights,
                                     double smoothing);
// Of a distribution over the classes.
Tensor softCrossEntropy(const Tensor& logProbabilities, Tensor target, const Tensor& classWeights,
                        double smoothing);

Tensor binaryCrossEntropy(const Tensor& p, const Tensor& target);
Tensor binaryCrossEntropyWithLogits(const Tensor& x, const Tensor& target,
                                    const Tensor& positiveWeight);
Tensor klDivergence(const Tensor& logProbabilities, const Tensor& target, bool logTarget);
Tensor multiMargin(const Tensor& x, const Tensor& labels, const Tensor& classWeights, double margin,
                   double exponent);

// Quadratic up to `width`, where its slope reaches 1.
Tensor smoothAbs(const Tensor& x, double width);
// Stirling's approximation of log(n!), and 0 up to 1.
Tensor logFactorial(const Tensor& n);

Tensor hingeEmbedding(const Tensor& x, const Tensor& target, double margin);
Tensor cosineEmbedding(const Tensor& a, const Tensor& b, const Tensor& target, double margin);

struct TripletOptions {
  double margin, order, epsilon;
  bool swap;  // the negative's distance is to the nearer of the other two
};
Tensor tripletMargin(const Tensor& anchor, const Tensor& positive, const Tensor& negative,
                     const TripletOptions& options);

}  // namespace lockstep

#endif  // OPS_COMPOSITES_LOSSES_H_
