// simulate-kernels PLAN FOLDER: compiles the kernels of a plan for CUDA for this processor, where
// the doubles will find them, and writes their PTX to PLAN.ptx.

#include <iostream>

#include "compiler/codegen/cpu/machine_code.h"
#include "compiler/diagnostics.h"
#include "compiler/driver/load_model.h"
#include "compiler/pipeline.h"
#include "llvm/Support/thread.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "runtime/io/files.h"
#include "runtime/plan/access.h"
#include "runtime/plan/plan_file.h"
#include "tests/cuda/simulator/host_kernels.h"
#include "tests/cuda/simulator/simulated_module.h"

namespace lockstep::simulator {
namespace {

namespace fs = std::filesystem;

void simulate(const fs::path& path, const fs::path& folder) {
  const auto plan = driver::take(runtime::Plan::Load(path));
  const std::span<const uint8_t> code = runtime::SpanOf(plan->program().code());
  expect(plan->program().target()->backend() == plan::Backend::Cuda, "the plan is not for CUDA");
  const std::string_view ptx = runtime::AsText(std::as_bytes(code.first(code.size() - 1)));
  driver::check(runtime::WriteFileAtomically(path.string() + ".ptx", ptx));
  const fs::path output = folder / SimulatedModule::FileName(ptx);
  if (fs::exists(output)) return;

  mlir::DialectRegistry registry;
  registerDialects(registry);
  mlir::registerNVVMDialectTranslation(registry);
  mlir::MLIRContext context(registry);
  context.loadDialect<GraphDialect>();
  const DiagnosticPrinter printer(&context, llvm::errs(), path.string());
  std::optional<Model> model = driver::loadModel(path, context);
  expect(model.has_value(), "cannot read the plan's graph");
  Recipe recipe;
  recipe.readToml(runtime::TextOf(plan->program().recipe()), path.string());
  const std::optional<CompiledPlan> again = compile(*model, recipe);
  expect(again && std::ranges::equal(again->program.code, code),
         "compiling the plan again gives other PTX");
  const std::vector<uint8_t> library =
      cpu::emitSharedObject(*model->module, cpu::targetNamed(Recipe().cpu), adaptForHost);
  driver::check(
      runtime::WriteFileAtomically(output, runtime::AsText(std::as_bytes(std::span(library)))));
}

}  // namespace
}  // namespace lockstep::simulator

int main(int count, char** words) {
  if (count != 3) {
    std::cerr << "usage: simulate-kernels PLAN FOLDER\n";
    return 2;
  }
  int status = 0;
  llvm::thread(std::optional(1U << 30), [&] {
    try {
      lockstep::simulator::simulate(words[1], words[2]);
    } catch (const std::exception& error) {
      std::cerr << "error: " << error.what() << "\n";
      status = 1;
    }
  }).join();
  return status;
}
