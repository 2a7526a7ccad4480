#include "compiler/driver/with_compiler.h"

#include <pthread.h>

#include <csignal>
#include <new>

#include "compiler/diagnostics.h"
#include "compiler/pipeline.h"
#include "llvm/Support/ErrorHandling.h"
#include "runtime/base/out_of_memory.h"

namespace lockstep::driver {
namespace {

// Passes recurse along chains of ops, and MLIR's parser along nested text. A stack counts in full
// against a limit on memory, so under one it gets only a share.
constexpr int64_t kStackBytes = int64_t{1} << 30;
constexpr int64_t kSharesOfLimit = 16;
constexpr size_t kSignalStackBytes = size_t{64} << 10;

void runOnDeepStack(llvm::function_ref<void()> body, std::optional<int64_t> limit) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes,
                            std::min(kStackBytes, limit.value_or(INT64_MAX) / kSharesOfLimit));
  const auto start = [](void* argument) -> void* {
    // An overflow of the stack can then be reported.
    std::vector<char> spare(kSignalStackBytes);
    stack_t stack{.ss_sp = spare.data(), .ss_size = spare.size()};
    sigaltstack(&stack, nullptr);
    (*static_cast<llvm::function_ref<void()>*>(argument))();
    stack.ss_flags = SS_DISABLE;
    sigaltstack(&stack, nullptr);
    return nullptr;
  };
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, start, &body);
  pthread_attr_destroy(&attributes);
  if (error != 0) runtime::ExitOutOfMemory();
  pthread_join(thread, nullptr);
}

}  // namespace

absl::Status withCompiler(llvm::raw_ostream& out, const std::string& file,
                          llvm::function_ref<bool(mlir::MLIRContext&)> work) {
  const std::optional<int64_t> limit = runtime::ProcessMemoryLimit();
  // Under a limit the smallest allocation may fail, and LLVM cannot be unwound from there.
  const std::new_handler earlier = std::set_new_handler(limit ? runtime::ExitOutOfMemory : nullptr);
  llvm::install_bad_alloc_error_handler(
      [](void*, const char*, bool) { runtime::ExitOutOfMemory(); });
  absl::Status status;
  const auto body = [&] {
    using Threading = mlir::MLIRContext::Threading;
    mlir::DialectRegistry registry;
    registerDialects(registry);
    mlir::MLIRContext context(registry, limit ? Threading::DISABLED : Threading::ENABLED);
    context.loadDialect<GraphDialect>();
    const DiagnosticPrinter printer(&context, out, file);
    try {
      if (!work(context)) status = absl::InvalidArgumentError("");
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("out of memory while compiling");
    } catch (const std::exception& error) {
      status = absl::InvalidArgumentError(error.what());
    }
  };
  runOnDeepStack(body, limit);
  llvm::remove_bad_alloc_error_handler();
  std::set_new_handler(earlier);
  return status;
}

}  // namespace lockstep::driver
