#include "compiler/codegen/cpu/target.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/TargetParser/Host.h"

namespace lockstep::cpu {

Target targetNamed(llvm::StringRef name) {
  const llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  for (const Target& target :
       {Target{"avx512",
               "x86-64-v4",
               16,
               true,
               {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx2", "fma", "bmi2"}},
        Target{"avx2", "x86-64-v3", 8, false, {"avx2", "fma", "bmi2", "f16c", "movbe"}}}) {
    auto onHost = [&](const std::string& feature) { return host.lookup(feature); };
    if (name == "host" ? llvm::all_of(target.features, onHost) : name == target.name) return target;
  }
  // What every x86-64 processor has.
  return {"portable", "x86-64", 4, false, {}};
}

}  // namespace lockstep::cpu
