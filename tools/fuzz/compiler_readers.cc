// The readers of `lockstep compile`: archives, the JSON inside them, dumps and recipes.

#include <zip.h>
#include "compiler/driver/load_model.h"
#include "compiler/pipeline.h"
#include "passes/recipe/recipe.h"
#include "tools/fuzz/scratch.h"

namespace lockstep::fuzz {
namespace {

// The archive that tools/fuzz/seeds.py wrote, with one entry changed and its checksum made good.
std::filesystem::path withEntry(const char* entry, std::string_view text) {
  std::filesystem::copy_file("template.pt2", "changed.pt2",
                             std::filesystem::copy_options::overwrite_existing);
  zip_t* archive = zip_open("changed.pt2", 0, nullptr);
  const zip_int64_t index = zip_file_add(
      archive, entry, zip_source_buffer(archive, text.data(), text.size(), 0), ZIP_FL_OVERWRITE);
  zip_set_file_compression(archive, index, ZIP_CM_STORE, 0);
  zip_close(archive);
  return "changed.pt2";
}

// What is accepted must also be written, and read back the same.
void readRecipe(std::string_view text) {
  Recipe recipe;
  recipe.readToml(text, "recipe");
  recipe.validate();
  Recipe again;
  again.readToml(recipe.toToml(), "recipe");
  if (again != recipe) std::abort();
}

void read(char reader, std::string_view text) {
  if (reader == 'r') return readRecipe(text);
  mlir::DialectRegistry registry;
  registerDialects(registry);
  mlir::MLIRContext context(registry, mlir::MLIRContext::Threading::DISABLED);
  context.loadDialect<GraphDialect>();
  const mlir::ScopedDiagnosticHandler quiet(&context,
                                            [](mlir::Diagnostic&) { return mlir::success(); });
  if (reader == 'a') driver::loadModel(Written("model.pt2", text), context);
  if (reader == 'g') driver::loadModel(withEntry("template/models/model.json", text), context);
  if (reader == 'w')
    driver::loadModel(withEntry("template/data/weights/model_weights_config.json", text), context);
  if (reader == 'd') driver::loadModel(Written("model.mlir", text), context);
}

}  // namespace

}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    if (size > 0) lockstep::fuzz::read(data[0], {data + 1, size - 1});
  } catch (const lockstep::ProgramError&) {
    return 0;  // a refusal
  }
  return 0;
}
