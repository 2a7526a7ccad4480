// Prints the timings as Markdown: a row as soon as it is measured, and a summary at the end.

#ifndef BENCHMARKS_DENSE_TABLE_H_
#define BENCHMARKS_DENSE_TABLE_H_

#include "benchmarks/dense/comparison.h"

namespace lockstep::benchmarks {

class Table {
 public:
  // The rows of one routine must follow each other.
  void PrintRow(const std::string& routine, const std::string& layer, const Comparison& comparison,
                const Timings& timings);
  void PrintSummary() const;

 private:
  struct Routine {
    std::string name;
    // For each shape, a library's time over Lockstep's. kLockstep's place has the fastest
    // library's.
    std::array<std::vector<double>, kOneDnnAlone> ratios;
  };

  std::vector<Routine> routines_;
};

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_TABLE_H_
