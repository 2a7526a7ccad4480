// The sections of `lockstep inspect` that are about a step's commands.

#ifndef RUNTIME_REPORT_INSPECT_COMMANDS_H_
#define RUNTIME_REPORT_INSPECT_COMMANDS_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/executor/sizes.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

// "model.py:41", without the file's folders.
std::string ShortLine(const plan::Source* source);

// Such as "axis 0 of input 'x'".
std::string MeaningOf(const plan::Program& program, const plan::Symbol& symbol);

// Its kind and its shapes, or nothing if the command is not a library call. On a mesh, the
// shapes are numbers if there are `sizes`, since a share's expression is too long to read.
std::pair<std::string, std::string> DescribeCall(const plan::Program& program,
                                                 const plan::Command& command,
                                                 const std::optional<Sizes>& sizes);

// The same, or a kernel and its ops, or a copy.
std::pair<std::string, std::string> DescribeWork(const plan::Program& program,
                                                 const plan::Command& command,
                                                 const std::optional<Sizes>& sizes);

// To fit a table's column.
std::string Shortened(std::string text);

// Such as "4*n*(t+1)".
std::string SpellProduct(const plan::Program& program, std::span<const uint32_t> sizes);

// The nearest, and no more than an int64_t holds.
int64_t WholeNumber(double amount);

std::string DescribeKernels(const plan::Program& program);
std::string DescribeLibraryCalls(const plan::Program& program, const std::optional<Sizes>& sizes);

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_INSPECT_COMMANDS_H_
