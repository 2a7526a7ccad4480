#include "benchmarks/dense/comparison.h"

#include <chrono>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"

namespace lockstep::benchmarks {
namespace {

// Relative, in the Euclidean norm. It allows for another order of a sum of 100,000 terms.
constexpr double kTolerance = 3e-5;
constexpr int64_t kColdBytes = int64_t{64} << 20;
// In seconds. A sample repeats a call that is shorter.
constexpr double kSample = 1e-3, kTrials = 0.06, kRounds = 0.15, kLongCall = 0.1;

double SecondsOf(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double RelativeError(std::span<const float> got, std::span<const float> wanted) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    size += wanted[i] * wanted[i];
  }
  return std::sqrt(error / size);
}

// Gives each call the copy of the cold tensors that has rested longest.
class Rotation {
 public:
  Rotation(const std::vector<Tensor>& tensors, Arena& arena) {
    int64_t bytes = 0;
    for (const Tensor& tensor : tensors) bytes += tensor.cold ? tensor.values.size_bytes() : 0;
    copies_.resize(bytes == 0 ? 1 : runtime::CeilDiv(kColdBytes, bytes));
    for (const Tensor& tensor : tensors) {
      for (std::vector<float*>& copy : copies_) {
        copy.push_back(tensor.values.data());
        if (!tensor.cold || &copy == copies_.data()) continue;
        copy.back() = arena.Floats(std::ssize(tensor.values)).data();
        std::ranges::copy(tensor.values, copy.back());
      }
    }
  }

  // The seconds of a call that is expected to take about `estimate`.
  double Sample(const Contender& contender, double estimate) {
    const int calls = static_cast<int>(std::ceil(kSample / estimate));
    const auto repeat = [&] {
      for (int i = 0; i < calls; ++i) contender.run(copies_[next_++ % copies_.size()]);
    };
    return SecondsOf(repeat) / calls;
  }

 private:
  std::vector<std::vector<float*>> copies_;
  size_t next_ = 0;
};

// How many samples of each of these calls fit in `budget` seconds.
int RoundsIn(double budget, const std::vector<double>& seconds, int least, int most) {
  const double round = std::transform_reduce(seconds.begin(), seconds.end(), 0.0, std::plus(),
                                             [](double call) { return std::max(call, kSample); });
  return std::clamp(static_cast<int>(budget / round), least, most) | 1;
}

}  // namespace

std::span<float> RandomFloats(Arena& arena, int64_t count, uint32_t seed) {
  const std::span<float> floats = arena.Floats(count);
  // The standard distributions would take longer than the products do.
  uint64_t state = seed;
  for (float& x : floats) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    x = static_cast<float>(state >> 40) * 0x1p-23F - 1;
  }
  return floats;
}

std::vector<double> Check(const Comparison& comparison, Arena& arena) {
  std::vector<float*> addresses;
  std::vector<std::pair<std::span<float>, std::span<float>>> results;  // each with Lockstep's
  for (const Tensor& tensor : comparison.tensors) {
    addresses.push_back(tensor.values.data());
    if (tensor.result) results.emplace_back(tensor.values, arena.Floats(std::ssize(tensor.values)));
  }
  std::vector<double> seconds;
  for (const Contender& contender : comparison.contenders) {
    for (const auto& [got, wanted] : results) std::ranges::fill(got, NAN);
    seconds.push_back(SecondsOf([&] { contender.run(addresses); }));
    if (contender.column == kOneDnnAlone) continue;
    for (const auto& [got, wanted] : results) {
      if (contender.column == kLockstep) std::ranges::copy(got, wanted.begin());
      const double error = RelativeError(got, wanted);
      if (std::isnan(error) || error > kTolerance) {
        throw std::runtime_error(absl::StrFormat("%s: the result of %s is %g from Lockstep's",
                                                 comparison.shape, contender.method, error));
      }
    }
  }
  return seconds;
}

Timings Measure(const Comparison& comparison, Arena& arena) {
  const std::vector<Contender>& all = comparison.contenders;
  std::vector<double> least = Check(comparison, arena);
  Rotation rotation(comparison.tensors, arena);
  // A long call's first run is as good a trial as any.
  const bool is_long = least[0] > kLongCall;
  const int trials = is_long ? 0 : RoundsIn(kTrials, least, 1, 5);
  for (int trial = 0; trial < trials; ++trial) {
    for (size_t i = 0; i < all.size(); ++i) {
      const double seconds = rotation.Sample(all[i], least[i]);
      least[i] = trial == 0 ? seconds : std::min(least[i], seconds);
    }
  }

  std::vector<const Contender*> finalists;
  std::vector<double> estimates;
  for (int column = 0; column < kColumns; ++column) {
    std::optional<size_t> best;
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].column == column && (!best || least[i] < least[*best])) best = i;
    }
    if (!best) continue;
    finalists.push_back(&all[*best]);
    estimates.push_back(least[*best]);
  }

  const int rounds = RoundsIn(kRounds, estimates, is_long ? 3 : 5, 31);
  std::vector<std::vector<double>> samples(finalists.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t turn = 0; turn < finalists.size(); ++turn) {
      const size_t i = round % 2 == 0 ? turn : finalists.size() - 1 - turn;
      samples[i].push_back(rotation.Sample(*finalists[i], estimates[i]));
    }
  }
  Timings timings;
  for (size_t i = 0; i < finalists.size(); ++i) {
    std::ranges::sort(samples[i]);
    timings[finalists[i]->column] = {finalists[i]->method, samples[i][rounds / 2]};
  }
  return timings;
}

}  // namespace lockstep::benchmarks
