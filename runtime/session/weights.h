// A session's parameters and buffers as PyTorch's state_dict: every one, under each of its names.

#ifndef RUNTIME_SESSION_WEIGHTS_H_
#define RUNTIME_SESSION_WEIGHTS_H_

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/io/tensor.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

std::set<std::string> WeightNames(const plan::Program& program);

// Sets all the weights, or on an error in `tensors` none. One name is enough for a tied weight, and
// element types are converted where that is safe. Returns the names that the plan has no use for.
absl::StatusOr<std::vector<std::string>> LoadWeights(Session& session, const TensorMap& tensors);

// The same for any states of the session.
absl::StatusOr<std::vector<std::string>> LoadStates(Session& session,
                                                    std::span<const plan::State* const> states,
                                                    const TensorMap& tensors);

// Every process of the job calls this, and gets all of the state.
absl::StatusOr<Tensor> GatherState(Session& session, Job& job, const plan::State& state);

// Fills `bytes` from a state, starting `offset` bytes in.
using StateReader = absl::FunctionRef<absl::Status(const plan::State& state, int64_t offset,
                                                   std::span<std::byte> bytes)>;

// Writes a .safetensors file, holding only a small part of it in memory at a time.
absl::Status WriteWeights(const plan::Program& program, StateReader read,
                          const std::filesystem::path& path);

// The same for a session whose process holds all the weights.
absl::Status SaveWeights(Session& session, const std::filesystem::path& path);

// Every process of the job calls this. The first writes the file, and the others send it their
// shards, if the weights have any.
absl::Status SaveWeights(Session& session, Job& job, const std::filesystem::path& path);

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_WEIGHTS_H_
