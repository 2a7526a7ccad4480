// A session's parameters and buffers as PyTorch's state_dict: every one, under each of its names.

#ifndef RUNTIME_SESSION_WEIGHTS_H_
#define RUNTIME_SESSION_WEIGHTS_H_

#include <filesystem>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/tensor.h"
#include "runtime/session/session.h"

namespace lockstep::runtime {

std::set<std::string> WeightNames(const plan::Program& program);

// In the order of a .safetensors file. An entry's tag is its state's index.
std::vector<SafetensorsWriter::Entry> WeightEntries(const plan::Program& program);

// Is told of bytes that have been read, and need not stay in memory.
using Evictor = std::function<void(std::span<const std::byte>)>;

// Sets all the weights, or on an error in `tensors` none. One name is enough for a tied weight, and
// element types are converted where that is safe. Returns the names that the plan has no use for.
//
// It reads, checks and converts only what this process's ranks hold, a few megabytes at a time.
absl::StatusOr<std::vector<std::string>> LoadWeights(Session& session, const TensorMap& tensors,
                                                     const Evictor& evict = nullptr);

// The same for any states of the session.
absl::StatusOr<std::vector<std::string>> LoadStates(Session& session,
                                                    std::span<const plan::State* const> states,
                                                    const TensorMap& tensors,
                                                    const Evictor& evict = nullptr);

// Whether the tensor equals the state, as far as this process holds that.
absl::StatusOr<bool> HoldsValue(Session& session, const plan::State& state,
                                const TensorView& tensor);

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
// shares, if the weights are divided.
absl::Status SaveWeights(Session& session, Job& job, const std::filesystem::path& path);

}  // namespace lockstep::runtime

#endif  // RUNTIME_SESSION_WEIGHTS_H_
