// Telling people which processes of a job differ, and how.

#ifndef RUNTIME_DISTRIBUTED_JOB_DIFFERENCES_H_
#define RUNTIME_DISTRIBUTED_JOB_DIFFERENCES_H_

#include <map>
#include <span>
#include <string>

namespace lockstep::runtime {

// "process 2" or "processes 0, 1 and 3"
std::string NameProcesses(std::span<const int> processes);

// "5 on processes 0 and 2; 7 on process 1", or empty if the values, by process, are all the same.
std::string DescribeDifferences(const std::map<int, std::string>& values);

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_DIFFERENCES_H_
