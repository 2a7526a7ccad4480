// Uses the runtime-only binary as a user would.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <thread>

#include "runtime/io/safetensors.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/programs.h"
#include "runtime/train/progress.h"

namespace lockstep::runtime {
namespace {

using std::filesystem::exists;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;
using Words = std::vector<std::string>;

constexpr const char* kBinary = "tools/cli/lockstep-run";

struct Outcome {
  int status;
  std::string text;  // both streams
};

pid_t Start(Words words, Words environment = {}) {
  words.insert(words.begin(), kBinary);
  const auto pointers = [](Words& list) {
    std::vector<char*> result;
    for (std::string& word : list) result.push_back(word.data());
    result.push_back(nullptr);
    return result;
  };
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, TestPath("log").c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, kBinary, &actions, nullptr, pointers(words).data(),
                                pointers(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), kBinary);
  return child;
}

Outcome Await(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, ReadFile(TestPath("log"))};
}

Outcome Call(const Words& words) { return Await(Start(words)); }

class LockstepRun : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(Regression(true).Write(TestPath("train.plan")));
    ASSERT_OK(Regression(false).Write(TestPath("eval.plan")));
    ASSERT_OK(WriteSafetensors(TestPath("data"), RegressionRows(0, 7).tensors));
  }

  static Words RunWords(const std::string& plan, const std::string& out, const Words& more = {}) {
    Words words = {"run",   TestPath(plan), "--data",       TestPath("data"),
                   "--out", TestPath(out),  "--batch-size", "3"};
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }
};

TEST_F(LockstepRun, HoldsNoLlvmAndNeedsNoMpi) {
  const std::string libraries = Await(Start({}, {"LD_TRACE_LOADED_OBJECTS=1"})).text;
  EXPECT_THAT(libraries, HasSubstr("libdnnl"));
  EXPECT_THAT(libraries, Not(ContainsRegex("libLLVM|libMLIR|libomp|libmpi")));
  const std::string binary = ReadFile(kBinary);
  EXPECT_NE(binary.find("_ZN8lockstep"), std::string::npos) << "the symbols were stripped";
  EXPECT_EQ(binary.find("_ZN4llvm"), std::string::npos);
  EXPECT_EQ(binary.find("_ZN4mlir"), std::string::npos);
}

TEST_F(LockstepRun, ExplainsItsCommandLine) {
  EXPECT_THAT(Call({"--version"}).text, ContainsRegex("^lockstep [0-9]"));
  EXPECT_THAT(Call({"run", "--help"}).text, HasSubstr("Examples:"));
  EXPECT_EQ(Call({}).status, 2);
  const Outcome zero = Call(RunWords("train.plan", "out", {"--epochs", "0"}));
  EXPECT_EQ(zero.status, 2);
  EXPECT_THAT(zero.text, HasSubstr("error: --epochs needs a whole number of at least 1"));
}

TEST_F(LockstepRun, TrainsThenEvaluates) {
  const Outcome trained =
      Call(RunWords("train.plan", "trained", {"--epochs", "2", "--devices", "cpu:0,cpu:1"}));
  ASSERT_EQ(trained.status, 0) << trained.text;
  EXPECT_THAT(trained.text, ContainsRegex("step 1/6 +loss 2.45 .*step 6/6.*cpu:1: peak memory"));
  EXPECT_THAT(ReadFile(TestPath("trained/metrics.jsonl")),
              ContainsRegex(R"(\{"step":6,"loss":[0-9.]+,"seconds":[-0-9.e]+,)"
                            "\"epoch\":2,\"rows\":1\\}\n$"));

  const std::filesystem::path weights = TestPath("trained/model.safetensors");
  const Outcome scored = Call(RunWords("eval.plan", "scored", {"--weights", weights}));
  ASSERT_EQ(scored.status, 0) << scored.text;
  const auto w = ValuesOf<float>(TensorFile::Open(weights)->tensors().at("w").bytes);
  const auto outputs = TensorFile::Open(TestPath("scored/outputs.safetensors"));
  const auto predictions = ValuesOf<float>(outputs->tensors().at("prediction").bytes);
  ASSERT_EQ(predictions.size(), 7U);
  EXPECT_NEAR(predictions[5], 0.5 * w[0] + w[1] - w[2], 1e-5);
  const auto losses = ValuesOf<float>(outputs->tensors().at("loss").bytes);
  ASSERT_EQ(losses.size(), 3U);
  const std::string summary = ReadFile(TestPath("scored/summary.json"));
  const std::string start = R"({"rows":7,"loss":)";
  ASSERT_THAT(summary, testing::StartsWith(start));
  EXPECT_NEAR(std::stod(summary.substr(start.size())),
              (3 * losses[0] + 3 * losses[1] + losses[2]) / 7, 1e-5);

  const std::string before = ReadFile(weights);
  const Outcome again = Call(RunWords("train.plan", "trained"));
  EXPECT_EQ(again.status, 1);
  EXPECT_THAT(again.text, HasSubstr("already holds the results of a run"));
  EXPECT_EQ(ReadFile(weights), before);
}

TEST_F(LockstepRun, KeepsFinishedWorkWhenAStepFails) {
  ASSERT_EQ(Call(RunWords("train.plan", "two", {"--steps", "2"})).status, 0);
  TensorSet data = RegressionRows(0, 7);
  data.Keep("y", Longs({7}, {0, 1, 2, 3, 4, 5, 12}));
  ASSERT_OK(WriteSafetensors(TestPath("data"), data.tensors));
  const Outcome outcome = Call(RunWords("train.plan", "out"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.text, ContainsRegex("error: step 3 .*rows 6 to 6.: model.py:41: label 12"));
  EXPECT_FALSE(exists(TestPath("out/model.safetensors")));
  EXPECT_EQ(ReadFile(TestPath("out/stopped.safetensors")),
            ReadFile(TestPath("two/model.safetensors")));

  EXPECT_EQ(Call(RunWords("train.plan", "none", {"--weights", TestPath("data")})).status, 1);
  EXPECT_FALSE(exists(TestPath("none")));
}

TEST_F(LockstepRun, KeepsFinishedWorkWhenTerminated) {
  const pid_t child = Start(RunWords("train.plan", "out", {"--steps", "10000000"}));
  for (int tries = 0; tries < 2000 && ReadFile(TestPath("out/metrics.jsonl")).empty(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  kill(child, SIGTERM);
  const Outcome outcome = Await(child);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.text, HasSubstr("stopped by SIGTERM\nnote: the weights after step"));
  EXPECT_TRUE(exists(TestPath("out/stopped.safetensors")));
  EXPECT_TRUE(ReadFile(TestPath("out/metrics.jsonl")).ends_with("}\n"));
}

TEST_F(LockstepRun, WritesJsonEvenForNan) {
  ASSERT_OK(WriteSafetensors(TestPath("data"), {{"x", Floats({1, 3}, {NAN, 0, 0}).view()},
                                                {"y", Longs({1}, {0}).view()}}));
  ASSERT_EQ(Call(RunWords("train.plan", "out")).status, 0);
  EXPECT_THAT(ReadFile(TestPath("out/metrics.jsonl")), HasSubstr(R"("loss":"NaN")"));
}

TEST_F(LockstepRun, ResumesAndProfilesAPipelineAndWritesShards) {
  ASSERT_OK(PipelinedRegression(2, 1).Write(TestPath("two.plan")));
  ASSERT_OK(PipelinedRegression(3, 2).Write(TestPath("three.plan")));
  ASSERT_EQ(Call(RunWords("train.plan", "plain", {"--steps", "3"})).status, 0);
  const auto run = [](const std::string& plan, Words more) {
    more.insert(more.end(), {"--resume", "--max-shard-size", "1KB"});
    return Call(RunWords(plan, "out", more));
  };
  EXPECT_THAT(run("two.plan", {"--mesh", "pipeline=3"}).text, HasSubstr("was cut into 2 stages"));
  ASSERT_EQ(run("two.plan", {"--steps", "1"}).status, 0);
  EXPECT_THAT(Call(RunWords("two.plan", "out", {"--resume"})).text,
              HasSubstr("give --max-shard-size as before"));
  const Outcome resumed = run("three.plan", {"--steps", "3", "--profile"});
  ASSERT_EQ(resumed.status, 0) << resumed.text;

  const auto weight = [](const std::string& file) {
    return ValuesOf<float>(TensorFile::Open(TestPath(file))->tensors().at("w").bytes);
  };
  EXPECT_THAT(weight("out/model/model-00001-of-00001.safetensors"),
              testing::Pointwise(testing::FloatNear(1e-5), weight("plain/model.safetensors")));
  EXPECT_THAT(ReadFile(TestPath("out/profile.txt")), HasSubstr("A step on cpu:2 in stage 2"));
  EXPECT_THAT(
      Call({"inspect", TestPath("three.plan"), "--json", "--profile", TestPath("out")}).text,
      ContainsRegex("\"profile\":.*descend.*residual"));
}

TEST_F(LockstepRun, Inspects) {
  const std::string plan = TestPath("train.plan");
  const std::string report = Call({"inspect", plan}).text;
  for (const char* pattern :
       {"x +float32 +.n, 3. +0", "n <= 100 +a table is that long +model.py:7", "tied to tied.w",
        "residual +1 +model.py:30", "matmul +1 +model.py:30 +.rows, 3. @ .3, 1.",
        "allreduce sum +2", "--size n=N +axis 0 of input 'x'"}) {
    EXPECT_THAT(report, ContainsRegex(pattern));
  }
  EXPECT_THAT(
      Call({"inspect", plan, "--size", "n=8", "--devices", "cpu:0,cpu:1", "--split", "1,3"}).text,
      ContainsRegex("Peak memory with n = 8.*cpu:1 +[0-9]+ +6 "));
  EXPECT_THAT(Call({"inspect", plan, "--batch-size", "101"}).text, HasSubstr("needs n <= 100"));
  EXPECT_THAT(Call({"inspect", plan, "--size", "t=1"}).text, HasSubstr("no size 't'; it has 'n'"));

  ASSERT_OK(Counting().Write(TestPath("counting.plan")));
  EXPECT_THAT(Call({"inspect", TestPath("counting.plan"), "--batch-size", "4"}).text,
              ContainsRegex("--size kept=N +a size that the data decides"));
  EXPECT_THAT(Call({"inspect", TestPath("counting.plan")}).text,
              ContainsRegex("allgather +1 +8.n B +model.py:30"));
  EXPECT_THAT(
      Call({"inspect", TestPath("counting.plan"), "--batch-size", "4", "--size", "kept=2"}).text,
      ContainsRegex("allgather +1 +32 B +model.py:30"));
}

TEST(Progress, PrintsAboutOneLineASecondOrUpdatesOneLine) {
  const auto show = [](bool terminal) {
    std::ostringstream out;
    {
      runtime::Progress progress(out, terminal, 7);
      for (int step = 0; step < 7; ++step) progress.Update(100, 0.25, 1.5);
    }
    return out.str();
  };
  EXPECT_EQ(show(false),
            "step 1/7  loss 1.5  400 rows/s  1.5 s left\n"
            "step 5/7  loss 1.5  400 rows/s  0.50 s left\n"
            "step 7/7  loss 1.5  400 rows/s\n");
  EXPECT_EQ(std::ranges::count(show(true), '\r'), 7);
  EXPECT_EQ(std::ranges::count(show(true), '\n'), 1);
}

}  // namespace
}  // namespace lockstep::runtime
