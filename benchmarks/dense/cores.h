// Keeps the system's scheduler out of the timings. A thread that waits for a core leaves the others
// spinning at a barrier for a whole time slice, which is longer than most calls.

#ifndef BENCHMARKS_DENSE_CORES_H_
#define BENCHMARKS_DENSE_CORES_H_

namespace lockstep::benchmarks {

// Gives each thread of the team one of the cores that this process may use.
void PinThreads(int threads);

// How long the team's threads have waited for their cores in all, or 0 if the kernel does not say.
double SecondsWaited(int threads);

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_CORES_H_
