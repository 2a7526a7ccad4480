#include "tools/with_compiler.h"
#include "compiler/diagnostics.h"
#include "compiler/pipeline.h"
#include "llvm/Support/thread.h"

namespace lockstep::cli {
namespace {
// Passes recurse along chains of ops, and MLIR's parser along nested text.
constexpr unsigned kStackBytes = 1U << 30;

}  // namespace
absl::Status withCompiler(llvm::raw_ostream& out, const std::string& file,
                          llvm::function_ref<bool(mlir::MLIRContext&)> work) {
  absl::Status status;
  llvm::thread(std::optional(kStackBytes), [&] {
    mlir::DialectRegistry registry;
    registerDialects(registry);
    mlir::MLIRContext context(registry);
    context.loadDialect<GraphDialect>();
    const DiagnosticPrinter printer(&context, out, file);
    try {
      if (!work(context)) status = absl::InvalidArgumentError("");
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("out of memory while compiling");
    } catch (const std::exception& error) {
      status = absl::InvalidArgumentError(error.what());
    }
  }).join();
  return status;
}

}  // namespace lockstep::cli
