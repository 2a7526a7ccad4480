#include "tools/cli/commands.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <memory>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "runtime/base/messages.h"
#include "runtime/base/out_of_memory.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/distributed/job/join.h"
#include "runtime/plan/version.h"
#include "runtime/report/roofline.h"
#include "runtime/train/run.h"
#include "tools/cli/devices.h"

namespace lockstep::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

// The libraries' constructors allocate too, and this runs before them.
[[gnu::used, gnu::section(".preinit_array")]] void (*const kBeforeLibraries)() =
    runtime::ReportCrashesForWantOfMemory;

// CLI11's own integers would read 010 as octal and clamp what overflows.
template <typename Target>
CLI::Option* AddNumber(CLI::App& app, const std::string& name, Target& target, int64_t least,
                       const std::string& help) {
  const auto parse = [&target, name, least](const std::string& text) {
    int64_t value = 0;
    if (!absl::SimpleAtoi(text, &value) || value < least) {
      throw CLI::ValidationError(absl::StrCat(name, " needs a whole number of at least ", least,
                                              ", not ", runtime::Quoted(text)));
    }
    target = value;
  };
  return app.add_option_function<std::string>(name, parse, help)->type_name("N");
}

void AddBytes(CLI::App& app, const std::string& name, std::optional<int64_t>& target,
              const std::string& help) {
  const auto parse = [&target, name](const std::string& text) {
    target = runtime::ParseBytes(text);
    if (!target) {
      throw CLI::ValidationError(
          absl::StrCat(name, " needs a size such as 512MiB or 40GB, not ", runtime::Quoted(text)));
    }
  };
  app.add_option_function<std::string>(name, parse, help)->type_name("SIZE");
}

void AddDeviceOptions(CLI::App& app, std::string& devices, std::string& split) {
  app.add_option("--devices", devices,
                 "The devices, such as cuda:0,cuda:1, or cpu:0,cpu:1, which share the cores "
                 "(default: as many as one replica of the plan's mesh takes)")
      ->type_name("LIST");
  app.add_option("--split", split,
                 "Each replica's share of every batch, such as 0,1,3; without a mesh, each device "
                 "is a replica (default: equal)")
      ->type_name("SHARES");
}

void AddMeshOption(CLI::App& app, std::string& mesh) {
  app.add_option("--mesh", mesh,
                 "Other sizes for the plan's tensor and context axes, such as tensor=3,context=2; "
                 "the data axis takes the devices that are left")
      ->type_name("AXIS=N,...");
}

// Examples are printed as they are written, not as a wrapped paragraph.
void SetExamples(CLI::App& app, const std::string& examples) {
  auto formatter = std::make_shared<CLI::Formatter>();
  formatter->enable_footer_formatting(false);
  app.formatter(formatter);
  app.footer(examples);
}

// A file would otherwise get the number of a closed stream, and with it all that is printed there.
// The stand-in for the standard output takes no writes, so that a lost report is still an error.
void FillClosedStreams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

int ParseAndRun(int argc, char** argv,
                const std::function<std::vector<Command>(CLI::App&)>& add_commands) {
  CLI::App app("Trains an exported PyTorch model, with the same result on any devices.",
               argc > 0 ? std::filesystem::path(argv[0]).filename().string() : "lockstep");
  app.set_version_flag("--version", absl::StrCat("lockstep ", runtime::kVersion));
  app.require_subcommand(0, 1);
  const std::vector<Command> commands = add_commands(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& mistake) {
    runtime::LetFirstProcessSpeak();
    runtime::PrintError(mistake.what());
    std::string words = app.get_name();
    for (const CLI::App* command : app.get_subcommands()) words += " " + command->get_name();
    std::cerr << "note: `" << runtime::Printable(words) << " --help` lists the choices\n";
    return kMisused;
  }
  for (const Command& command : commands) {
    if (!command.app->parsed()) continue;
    const absl::Status status = command.action();
    if (!status.ok() && !status.message().empty()) runtime::PrintError(status.message());
    return status.ok() ? 0 : kFailed;
  }
  std::cerr << app.help();
  return kMisused;
}

}  // namespace

void AddForecastOptions(CLI::App& app, runtime::ForecastOptions& options) {
  app.add_option("--size", options.sizes,
                 "The value of a symbolic size, for predicting memory; may be repeated")
      ->type_name("NAME=N")
      ->allow_extra_args(false);
  AddNumber(app, "--batch-size", options.batch_size, 1, "Rows in a batch, over all devices");
  AddDeviceOptions(app, options.devices, options.split);
  AddNumber(app, "--ranks", options.ranks, 1, "That many devices, in place of --devices")
      ->excludes("--devices");
}

void AddMemoryLimit(CLI::App& app, std::optional<int64_t>& limit, const std::string& help) {
  AddBytes(app, "--memory-limit", limit, help);
}

Command AddDevicesCommand(CLI::App& app) {
  return {app.add_subcommand("devices",
                             "List this machine's devices, and the versions of NVIDIA's libraries"),
          [] { return runtime::Print(DescribeMachine()); }};
}

Command AddRunCommand(CLI::App& app) {
  auto options = std::make_shared<runtime::RunOptions>();
  CLI::App& run = *app.add_subcommand("run", "Train with a plan, or evaluate with an --eval plan");
  run.add_option("plan", options->plan, "The plan that `lockstep compile` wrote")
      ->type_name("MODEL.plan")
      ->required();
  run.add_option("--data", options->data,
                 "A folder with one file a batch, taken in name order, or one file of whole "
                 "arrays; files are .safetensors or .npz, with tensors named as the inputs. "
                 "With {rank} in it, each MPI process reads its own")
      ->type_name("PATH")
      ->required();
  run.add_option("--out", options->out,
                 "The folder for the results; it must hold no earlier ones, unless to --resume")
      ->type_name("DIR")
      ->required();
  CLI::Option* epochs =
      AddNumber(run, "--epochs", options->epochs, 1, "Passes over the data (default: 1)");
  AddNumber(run, "--steps", options->steps, 1, "Steps to take, going over the data as needed")
      ->excludes(epochs);
  AddNumber(
      run, "--batch-size", options->data_options.batch_size, 1,
      "Rows in a batch, over all devices, or with {rank} in one process; needed for whole arrays");
  run.add_flag("--shuffle", options->data_options.shuffle,
               "Take the rows, or a folder's files, in a new random order each epoch");
  AddNumber(run, "--seed", options->data_options.seed, 0,
            "Seed of the shuffling and of the model's random numbers (default: 0)");
  AddDeviceOptions(run, options->devices, options->split);
  AddMeshOption(run, options->mesh);
  run.add_option("--weights", options->weights,
                 "Start from these weights, not from those in the plan: a file, a save_pretrained "
                 "folder, or its index or shards")
      ->type_name("PATH")
      ->allow_extra_args(false);
  // A shell's wildcard puts further shards after the first.
  run.add_option_function<std::vector<std::string>>(
         "shards",
         [options, &run](const std::vector<std::string>& paths) {
           std::vector<std::string> stray = run.remaining();
           if (options->weights.empty()) stray.insert(stray.end(), paths.begin(), paths.end());
           if (!stray.empty()) throw CLI::ExtrasError(stray);
           options->weights.insert(options->weights.end(), paths.begin(), paths.end());
         })
      ->group("");
  AddNumber(
      run, "--timeout", options->timeout_seconds, 1,
      absl::StrCat("How long a GPU or an MPI process waits for another before it stops the run ",
                   "(default: ", options->timeout_seconds, ")"))
      ->type_name("SECONDS");
  AddMemoryLimit(run, options->memory_limit,
                 "The most memory for tensors on each device; a batch that cannot fit is refused");
  AddNumber(run, "--checkpoint-every", options->checkpoint_every, 1,
            "Save a checkpoint in DIR/checkpoints every N steps");
  AddNumber(run, "--checkpoint-seconds", options->checkpoint_seconds, 0,
            "Save one when the last is this old, or with 0 never (default: 60, or longer if "
            "saving would take over 1% of the time)")
      ->type_name("SECONDS");
  AddBytes(run, "--max-shard-size", options->max_shard_bytes,
           "Write the trained weights to the folder DIR/model, in shards of this size with an "
           "index, as save_pretrained does; each process writes only its own part");
  CLI::Option* resume = run.add_flag(
      "--resume", options->resume,
      "Go on from the newest checkpoint in DIR, or start afresh if DIR has no weights");
  run.add_flag("--new-data", options->new_data, "Go on although --data is not the checkpoint's")
      ->needs(resume);
  run.add_flag("--profile", options->profile,
               "Time each kernel, and write DIR/profile.txt and DIR/trace.json");
  CLI::Option* eval_plan =
      run.add_option("--eval-plan", options->eval_plan,
                     "An --eval plan of the model, to run on the weights while they train")
          ->type_name("FILE");
  eval_plan->needs(
      run.add_option("--eval-data", options->eval_data, "Its data, in the forms of --data")
          ->type_name("PATH")
          ->needs(eval_plan));
  AddNumber(run, "--eval-every", options->eval_every, 1,
            "Steps between evaluations (default: an epoch's)")
      ->needs(eval_plan);
  AddNumber(run, "--eval-batch-size", options->eval_batch_size, 1,
            "Rows in its batches (default: --batch-size)")
      ->needs(eval_plan);
  SetExamples(run, R"(
Training writes DIR/metrics.jsonl, DIR/checkpoints and DIR/model.safetensors, or
DIR/stopped.safetensors if it ends early. Evaluation writes DIR/metrics.jsonl,
DIR/outputs.safetensors and DIR/summary.json.

Examples:
  lockstep run train.plan --data train.npz --batch-size 64 --shuffle --epochs 10 \
      --devices cpu:0,cpu:1 --out trained
  lockstep run eval.plan --data test.npz --batch-size 256 \
      --weights trained/model.safetensors --out scores
  mpirun -n 4 --bind-to none lockstep run train.plan --data 'shards/{rank}' --out trained)");
  return {&run, [options] { return runtime::Run(*options); }};
}

Command AddInspectCommand(CLI::App& app, Inspector inspector) {
  auto options = std::make_shared<InspectOptions>();
  CLI::App& inspect = *app.add_subcommand(
      "inspect", "Show a plan's inputs, weights, kernels, collectives and peak memory");
  inspect.add_option("file", options->file, "The plan")->type_name("FILE");
  AddForecastOptions(inspect, options->forecast);
  AddMeshOption(inspect, options->forecast.mesh);
  const auto add_form = [&](const std::string& flag, std::optional<std::string>& path,
                            const std::string& help) {
    return inspect
        .add_option_function<std::string>(
            flag, [&path](const std::string& given) { path = given; },
            help + ", in FILE or else on the standard output")
        ->type_name("FILE")
        ->expected(0, 1);
  };
  add_form("--html", options->html, "One page with the graph, the passes, memory and collectives")
      ->excludes(add_form("--json", options->json, "The same facts, but for the passes, as JSON"));
  inspect.final_callback([options] {
    // In `inspect --json train.plan`, the path is the plan's.
    for (std::optional<std::string>* path : {&options->html, &options->json}) {
      if (options->file.empty() && *path) options->file.swap(**path);
    }
    if (options->file.empty()) throw CLI::RequiredError("file");
  });
  inspect.add_option("--gpu", options->gpu, "Estimate a step's time from this GPU's peak rates")
      ->check(CLI::IsMember(runtime::KnownGpus()));
  inspect
      .add_option("--profile", options->profile,
                  "Add the times from the results of `run --profile`")
      ->type_name("DIR");
  SetExamples(inspect, R"(
Examples:
  lockstep inspect train.plan --batch-size 64 --devices cpu:0,cpu:1
  lockstep inspect train.plan --batch-size 64 --profile trained --html report.html)");
  return {&inspect,
          [options, inspector = std::move(inspector)] { return RunInspect(*options, inspector); }};
}

int Main(int argc, char** argv,
         const std::function<std::vector<Command>(CLI::App&)>& add_commands) {
  FillClosedStreams();
  // A file that outgrows `ulimit -f` is then a failed write, which leaves no partial file.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return ParseAndRun(argc, argv, add_commands);
  } catch (...) {
    runtime::PrintError(runtime::CurrentExceptionAsStatus().message());
    return kFailed;
  }
}

}  // namespace lockstep::cli
