// `lockstep` with the compiler. Users start it through the command in lockstep.cc.

#include <unistd.h>

#include <filesystem>
#include <memory>

#include "CLI/CLI.hpp"
#include "compiler/driver/compile.h"
#include "compiler/driver/explain.h"
#include "passes/recipe/recipe.h"
#include "runtime/base/text.h"
#include "runtime/io/files.h"
#include "tools/cli/commands.h"

namespace lockstep::cli {
namespace {

void AddRecipeFlags(CLI::App& app, driver::CompileOptions& options) {
  using Form = Recipe::Key::Form;
  for (const Recipe::Key& key : Recipe::keys()) {
    const std::string flag = std::string("--") + key.name;
    auto set = [&options, &key](const std::string& value) {
      options.settings.emplace_back(key.name, value);
    };
    CLI::Option* option = nullptr;
    if (key.form == Form::Switch) {
      option = app.add_flag_function(
          flag, [set](int64_t count) { set(count > 0 ? "true" : "false"); }, key.help);
    } else {
      option = app.add_option(flag, key.help)->type_name(key.placeholder)->each(set);
      if (key.form == Form::List) option->take_all();
    }
    option->group("Recipe (each is also a key of the --config file)");
  }
}

void AddNetworkOptions(CLI::App& app, driver::Network& network) {
  app.add_option("--node-devices", network.nodeDevices,
                 "For --mesh auto, the devices in one machine (default 8)")
      ->type_name("N")
      ->check(CLI::PositiveNumber);
  const auto add_speed = [&](const std::string& flag, int64_t& speed, const std::string& help) {
    const auto parse = [&speed, flag](const std::string& text) {
      speed = runtime::ParseBytes(text).value_or(0);
      if (speed == 0)
        throw CLI::ValidationError(flag + " needs the bytes of one second, such as 50GB, not " +
                                   runtime::Quoted(text));
    };
    app.add_option_function<std::string>(flag, parse, help)->type_name("SIZE");
  };
  add_speed("--node-link", network.nodeLink,
            "What a device sends in a second within its machine (default 300GB)");
  add_speed("--network-link", network.networkLink,
            "What a device sends in a second to other machines (default 25GB)");
}

Command AddCompileCommand(CLI::App& app) {
  auto options = std::make_shared<driver::CompileOptions>();
  CLI::App* command = app.add_subcommand("compile", "Compile an exported model to a plan");
  command
      ->add_option("model", options->model,
                   "A .pt2 archive of torch.export.save, a .mlir dump, or a plan")
      ->type_name("FILE")
      ->required();
  command->add_option("-o,--output", options->output, "The plan to write")
      ->type_name("FILE")
      ->required();
  command->add_option("--config", options->config, "A recipe in TOML; flags override it")
      ->type_name("FILE");
  command->add_option("--dump-ir", options->dumpDir, "Write the IR after each pass to this folder")
      ->type_name("DIR");
  command->add_flag("--no-weights", options->noWeights,
                    "Leave the first weights out of the plan; `run` then needs --weights");
  // For the Python package, whose archive and recipe are not the user's.
  command->add_flag("--anonymous-files", options->anonymousFiles)->group("");
  AddMemoryLimit(
      *command, options->memoryLimit,
      "Add the cheapest recomputation with which each device fits in this, at the sizes below");
  AddForecastOptions(*command, options->forecast);
  AddNetworkOptions(*command, options->network);
  command
      ->add_option("--like", options->like,
                   "Take the mesh, the ZeRO stage and each weight's place from this plan, as an "
                   "evaluation plan beside it must")
      ->type_name("PLAN");
  AddRecipeFlags(*command, *options);
  command->footer(
      "Example:\n  lockstep compile model.pt2 -o model.plan --optimizer adamw --lr 3e-4");
  return {command, [options] { return driver::Compile(*options); }};
}

// A dump is compiled the rest of the way first.
absl::StatusOr<runtime::Plan> LoadPlanOrDump(const std::filesystem::path& path) {
  if (path.extension() != ".mlir") return runtime::Plan::Load(path);
  std::string folder = std::filesystem::temp_directory_path() / "lockstep-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return runtime::FileError("make", folder);
  const driver::CompileOptions options{.model = path,
                                       .output = std::filesystem::path(folder) / "dump.plan"};
  const absl::Status status = driver::Compile(options);
  absl::StatusOr<runtime::Plan> plan = status.ok() ? runtime::Plan::Load(options.output) : status;
  std::filesystem::remove_all(folder);
  return plan;
}

}  // namespace
}  // namespace lockstep::cli

int main(int argc, char** argv) {
  using namespace lockstep::cli;  // NOLINT(google-build-using-namespace)
  return Main(argc, argv, [](CLI::App& app) {
    return std::vector{AddCompileCommand(app), AddRunCommand(app),
                       AddInspectCommand(app, {LoadPlanOrDump, lockstep::driver::Explain}),
                       AddDevicesCommand(app)};
  });
}
