// What only the compiler can tell about a plan.

#ifndef RUNTIME_REPORT_EXPLANATION_H_
#define RUNTIME_REPORT_EXPLANATION_H_

#include <string>
#include <vector>

namespace lockstep::runtime {

struct Explanation {
  // An op of the whole step, once it has its placements and collectives. Each has its place in
  // `graph` as its number.
  struct Op {
    std::string name;
    std::string label;  // of an input, a state or an output
    std::vector<size_t> operands;
    std::vector<std::string> types;
    std::string module;
    std::string source;
    bool forward;
  };
  struct Stage {
    std::string name;
    std::string text;  // compressed by zlib
  };

  std::vector<Op> graph;
  std::vector<Stage> stages;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_EXPLANATION_H_
