// How long ops take, roughly, at typical sizes. It serves to compare parts of one model.

#ifndef PASSES_ANALYSIS_WORK_H_
#define PASSES_ANALYSIS_WORK_H_

#include "ops/core/interfaces.h"

namespace lockstep {

// Gives a size's value.
using SizeValues = llvm::function_ref<double(const Size&)>;
inline double typicalValue(const Size& size) { return static_cast<double>(size.typical()); }

inline double typicalBytes(mlir::Value value) { return typicalValue(typeOf(value).bytes()); }

// The multiply-adds of a call to a library, and 0 for any other op.
double libraryWork(mlir::Operation* op, SizeValues valueOf = typicalValue);

}  // namespace lockstep

#endif  // PASSES_ANALYSIS_WORK_H_
