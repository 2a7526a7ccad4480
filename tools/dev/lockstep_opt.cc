// `lockstep-opt`: runs any of the compiler's passes on IR text. For tests and for debugging; its
// flags and the IR's syntax may change between releases.

#include "compiler/import/import.h"
#include "compiler/pipeline.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int main(int argc, char** argv) {
  if (argc == 2 && llvm::StringRef(argv[1]) == "--list-ops") {
    for (const std::string& name : lockstep::supportedOps()) llvm::outs() << name << "\n";
    return 0;
  }
  mlir::DialectRegistry registry;
  lockstep::registerDialects(registry);
  for (const lockstep::Stage& stage : lockstep::allStages()) {
    mlir::registerPass([stage] { return lockstep::createPass(stage); });
  }
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Lockstep's pass driver\n", registry));
}
