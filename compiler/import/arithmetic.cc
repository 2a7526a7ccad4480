#include "compiler/import/arithmetic.h"

#include <cmath>

#include "ops/generators.h"
#include "ops/program.h"
#include "ops/reductions.h"
#include "ops/views.h"

namespace lockstep::pt2 {
namespace {

// Beyond this, the roundings of repeated multiplication add up to more than libm's one.
constexpr double kMaxMultipliedPower = 8;

// Where C's remainder has the other sign than Python's.
Tensor wraps(const Tensor& remainder, const Tensor& divisor) {
  return notEqual(remainder, 0) & (less(remainder, 0) ^ less(divisor, 0));
}

Tensor multiplyOut(const Tensor& x, int64_t times) {
  if (times == 1) return x;
  const Tensor half = multiplyOut(x, times / 2);
  return times % 2 == 0 ? half * half : half * half * x;
}

// A power whose gradient at 0 is 0.
Tensor flatPower(const Tensor& x, double exponent) {
  const Tensor zero = equal(x, 0);
  return select(zero, std::pow(0.0, exponent), power(select(zero, 1, x), exponent));
}

}  // namespace

Tensor floorDivide(const Tensor& a, const Tensor& b) {
  const Tensor remainder = a % b;
  const Tensor borrow = cast(wraps(remainder, b), a.element());
  if (!isFloat(a.element())) return a / b - borrow;
  // floor(a / b) would be one too many where the quotient rounds up to a whole number.
  return detach(select(equal(b, 0), a / b, round((a - remainder) / b) - borrow));
}

Tensor floorRemainder(const Tensor& a, const Tensor& b) {
  const Tensor remainder = a % b;
  return select(wraps(remainder, b), remainder + b, remainder);
}

Tensor power(const Tensor& x, const Tensor& exponent) {
  if (isFloat(x.element())) return pow(x, exponent);
  // Past 63 only a base of -1, 0 or 1 fits, and for those the exponent's parity is enough.
  const Tensor negative = less(exponent, 0);
  const Tensor bits = select(negative | less(63, exponent), (exponent & 1) + 64, exponent);
  Tensor square = x;
  Tensor result = fullLike(x, 1);
  for (int bit = 1; bit <= 64; bit *= 2) {
    result = select(notEqual(bits & bit, 0), result * square, result);
    square = square * square;
  }
  return select(negative & notEqual(abs(x), 1), 0, result);
}

Tensor power(const Tensor& x, double exponent) {
  if (exponent == 0) return fullLike(x, 1);
  const bool small = exponent == std::floor(exponent) && std::abs(exponent) <= kMaxMultipliedPower;
  if (small && exponent > 0) return multiplyOut(x, static_cast<int64_t>(exponent));
  if (isFloat(x.element())) {
    if (small) return 1 / multiplyOut(x, static_cast<int64_t>(-exponent));
    if (std::abs(exponent) == 0.5) return exponent > 0 ? sqrt(x) : rsqrt(x);
  }
  return power(x, scalar(x.builder(), x.element(), exponent));
}

Tensor isInfinite(const Tensor& x) {
  return isFloat(x.element()) ? equal(abs(x), kInfinity) : notEqual(x, x);
}

Tensor xLogY(const Tensor& x, const Tensor& y) {
  return x * log(select(equal(x, 0) & lessEqual(y, 0), 1, y));
}

Tensor logSigmoid(const Tensor& x) { return minimum(x, 0) - log1p(exp(-abs(x))); }

Tensor flatSqrt(const Tensor& x) { return flatPower(x, 0.5); }

Tensor vectorNorm(const Tensor& x, double order, llvm::ArrayRef<int64_t> axes) {
  if (order == 0) return sum(cast(notEqual(x, 0), x.element()), axes);
  if (order == 1) return sum(abs(x), axes);
  if (order == 2) return flatSqrt(sum(x * x, axes));
  if (std::isinf(order)) return reduce(abs(x), order > 0 ? Reduction::Max : Reduction::Min, axes);
  return flatPower(sum(flatPower(abs(x), order), axes), 1 / order);
}

Tensor dropout(Context& context, const Tensor& x, double p) {
  if (p == 0) return x;
  const Tensor kept = lessEqual(p, context.uniform(x.type()));
  return ifTraining(select(kept, x * (p < 1 ? 1 / (1 - p) : 0), 0), x);
}

}  // namespace lockstep::pt2
