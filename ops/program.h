// The frame of a step; see program.td.

#ifndef OPS_PROGRAM_H_
#define OPS_PROGRAM_H_

#include "mlir/IR/BuiltinOps.h"
#include "ops/core/interfaces.h"

#define GET_OP_CLASSES
#include "ops/program.h.inc"

namespace lockstep {

void addProgramOps(GraphDialect& dialect);

// Marks a module whose model was traced in each of its modes, so that none has to be inferred.
inline constexpr llvm::StringLiteral kTracedModesAttribute = "ls.traced_modes";

// The version of the IR's syntax and passes, on a module that has been through any of them. One
// without it has version 1; compiler/driver/migrate.h brings that up to date.
inline constexpr llvm::StringLiteral kVersionAttribute = "ls.version";
inline constexpr int64_t kIrVersion = 2;

// The nested module that holds an optimiser's update, if one was traced. Its program is a function:
// its inputs and outputs have the names of states, and a gradient has its parameter's after this
// prefix.
inline constexpr llvm::StringLiteral kUpdateModule = "update";
inline constexpr llvm::StringLiteral kGradientPrefix = "gradient of ";
// So has the boolean that says whether this step gives the parameter a gradient at all.
inline constexpr llvm::StringLiteral kReachedPrefix = "gradient reaches ";

// An empty program at the end of the module.
ProgramOp addProgram(mlir::ModuleOp module);

// Each state once, though several stages of a pipeline may hold it.
llvm::SmallVector<StateOp> statesOf(mlir::ModuleOp module);

// About the Builder's location; see ls.note.
void addNote(Builder& b, const llvm::Twine& text);

// A new state at the top of the program that starts as `value` everywhere.
Tensor addState(Builder& b, llvm::StringRef name, llvm::StringRef kind, TensorType type,
                double value);
// The i64 scalars for the steps finished so far and for the run's seed, made on first use.
Tensor stepCounter(Builder& b);
Tensor seed(Builder& b);

// What the loss is multiplied by before its gradient is taken. If it is new, it starts as `first`.
Tensor lossScale(Builder& b, double first);

void update(const Tensor& state, const Tensor& value);
// `value` is broadcast to the target's shape.
void write(const Tensor& target, const Tensor& value);
Tensor ifTraining(const Tensor& training, const Tensor& evaluation);
void require(Builder& b, const Condition& condition, const llvm::Twine& reason);
// The step fails with `message` unless the boolean scalar `holds`. See ls.keep for `barrier`.
void failUnless(const Tensor& holds, llvm::StringRef message, bool barrier = false);
// See ls.guard. The tensor has one element.
void guard(const Tensor& scalar, int64_t expected, int64_t number);

// The value of an integer scalar, as a new symbol.
Size readSize(const Tensor& scalar, llvm::StringRef symbol, const std::optional<Size>& bound = {});

// The symbol that `op` defines from the data, or nothing. No op that mentions the symbol may move
// above it.
llvm::StringRef definedSymbol(mlir::Operation* op);

}  // namespace lockstep

#endif  // OPS_PROGRAM_H_
