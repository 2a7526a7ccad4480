// Things that must be the same in every process of a job.

#ifndef RUNTIME_DISTRIBUTED_JOB_FACTS_H_
#define RUNTIME_DISTRIBUTED_JOB_FACTS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/distributed/job/job.h"

namespace lockstep::runtime {

struct Fact {
  std::string name;  // such as "--seed"
  std::string value;
};

// Every process brings the same names in the same order. If any values differ, all get the same
// error, which lists them.
absl::Status RequireSame(Job& job, const std::vector<Fact>& facts);

// Gives all processes the error of the first that brings one.
absl::Status Agree(Job& job, const absl::Status& own);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_FACTS_H_
