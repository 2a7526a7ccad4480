#include "runtime/distributed/job/job.h"

#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/base/status.h"
#include "runtime/distributed/job/differences.h"
#include "runtime/distributed/job/facts.h"
#include "runtime/distributed/job/launcher.h"
#include "runtime/distributed/job/queued_transport.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/jobs.h"

namespace lockstep::runtime {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::StartsWith;

absl::Status Barrier(Job& job) { return job.ShareWords({}).status(); }

// Who reports what, when each process leaves with the result of `body`. One that returns no error
// goes silent instead.
std::vector<std::string> Reports(int processes, const std::function<absl::Status(Job&)>& body,
                                 Seconds timeout = 20s) {
  std::mutex mutex;
  std::vector<std::string> reports;
  OnProcesses(
      processes,
      [&](Job& job) {
        const absl::Status status = body(job);
        if (status.ok()) return;
        job.Leave(status);
        job.Report([&](const absl::Status& cause) {
          const std::scoped_lock lock(mutex);
          reports.push_back(absl::StrCat(job.process(), " says ", cause.message()));
        });
      },
      timeout);
  return reports;
}

TEST(Job, SharesBytesOfAnyLength) {
  OnProcesses(3, [](Job& job) {
    const std::string own = std::array{"ab", "", "cde"}[job.process()];
    EXPECT_THAT(job.Share(own).value(), ElementsAre("ab", "", "cde"));
    const std::vector<std::string> gathered = job.GatherAtFirst(own).value();
    EXPECT_EQ(gathered[2], job.process() == 0 ? "cde" : "");
  });
  EXPECT_THAT(Job().Share("alone").value(), ElementsAre("alone"));
}

TEST(Job, FinishesTheExchangesBeforeAFailureAndReportsItOnce) {
  const auto body = [](Job& job) {
    EXPECT_TRUE(Barrier(job).ok());
    if (job.process() >= 2) return Invalid("bad file ", job.process());
    const absl::Status status = Barrier(job);
    EXPECT_TRUE(absl::IsAborted(status));
    EXPECT_FALSE(job.Outgoing(1).ok());
    return status;
  };
  EXPECT_THAT(Reports(4, body), ElementsAre("0 says process 2: bad file 2"));
  EXPECT_THAT(Reports(3, [](Job&) { return Invalid("bad file"); }), ElementsAre("0 says bad file"));
}

TEST(Job, NamesAProcessThatStalls) {
  const auto stalling = [](int stalled) {
    return Reports(
        3, [&](Job& job) { return job.process() == stalled ? absl::OkStatus() : Barrier(job); },
        0.1s);
  };
  EXPECT_THAT(stalling(2), ElementsAre(StartsWith("0 says process 2 did not answer for 0.1 s")));
  EXPECT_THAT(stalling(0), ElementsAre(StartsWith("1 says process 0 did not answer for 0.1 s")));
}

TEST(Job, IsInterruptedOnlyWhereThatIsSafe) {
  const auto body = [](Job& job) {
    if (job.process() == 1) {
      std::this_thread::sleep_for(200ms);
      return Barrier(job);
    }
    job.InterruptWith([] { return absl::CancelledError("stopped"); });
    job.set_interruptible(false);
    EXPECT_TRUE(Barrier(job).ok());
    job.set_interruptible(true);
    return Barrier(job);
  };
  EXPECT_THAT(Reports(2, body), ElementsAre("0 says stopped while waiting for process 1"));
}

TEST(Facts, NamesEverythingThatDiffers) {
  OnProcesses(3, [](Job& job) {
    ASSERT_OK(RequireSame(job, {{"--seed", "1"}}));
    EXPECT_EQ(ErrorOf(RequireSame(job, {{"--seed", job.process() == 1 ? "2" : "1"},
                                        {"--steps", "5"},
                                        {"the plan", job.process() == 0 ? "a" : "b"}})),
              "the processes disagree about --seed: 1 on processes 0 and 2; 2 on process 1\n"
              "note: also about the plan: a on process 0; b on processes 1 and 2");
  });
  EXPECT_EQ(NameProcesses({{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}}),
            "processes 0, 1, 2, 3, 4, 5, 6, 7 and 2 more");
}

TEST(Job, WaitsPastTheTimeoutWithPatience) {
  const auto body = [](Job& job) {
    const Job::Patience patience(job);
    if (job.process() == 0) std::this_thread::sleep_for(300ms);
    return Barrier(job);
  };
  EXPECT_THAT(Reports(2, body, 0.1s), ElementsAre());
}

TEST(Job, NamesWhatAProcessLeftWithAndNotItsLostConnection) {
  auto first = std::make_unique<QueuedTransport>(0, 2);
  auto second = std::make_unique<QueuedTransport>(1, 2);
  QueuedTransport& from = *first;
  QueuedTransport& to = *second;
  Job gone(std::move(first), 1h);
  Job job(std::move(second), 1h);
  gone.Leave(Invalid("bad file"));
  to.Deliver({0, from.TakeLetter(1).value()});
  to.MarkEnded(0);
  to.FailTransfers(0, LostConnection(0, "closed"));

  job.Leave(Barrier(job));
  std::string report;
  job.Report([&](const absl::Status& cause) { report = cause.message(); });
  EXPECT_EQ(report, "process 0: bad file");
}

TEST(Job, NamesTheProcessAtFaultAndNotOneThatWaitsForIt) {
  std::vector<std::unique_ptr<Job>> jobs;
  std::vector<QueuedTransport*> queues;
  for (int process = 0; process < 2; ++process) {
    auto transport = std::make_unique<QueuedTransport>(process, 3);
    queues.push_back(transport.get());
    jobs.push_back(std::make_unique<Job>(std::move(transport), process == 0 ? 0.1s : 1h));
  }
  // Process 0 waits for 1, which waits for 2. Time stands still for process 0 while it asks whether
  // it is interrupted, so the answer to its roll call is never late.
  const std::jthread second([&] { EXPECT_FALSE(jobs[1]->OpenPipe(1, 2).Receive({}).ok()); });
  jobs[0]->InterruptWith([&] {
    if (queues[0]->AllPosted()) return absl::OkStatus();
    queues[1]->Deliver({0, queues[0]->TakeLetter(1).value()});
    queues[0]->Deliver({1, queues[1]->TakeLetter(0).value()});
    for (const int peer : {1, 2}) queues[0]->FinishLetter(peer);
    return absl::OkStatus();
  });
  EXPECT_THAT(ErrorOf(jobs[0]->OpenPipe(1, 1).Receive({})), StartsWith("process 2 did not answer"));
  jobs[1]->GiveUp();
}

TEST(Job, FinishesAChannelsExchangesBeforeAFailure) {
  OnProcesses(3, [](Job& job) {
    if (job.process() == 2) return job.Leave(Invalid("not in the channel"));
    Channel& channel = job.OpenChannel(1, {0, 1});
    for (int i = 0; i < 3; ++i) ASSERT_OK(channel.ShareWords({}));
    if (job.process() == 1) return job.Leave(Invalid("bad file"));
    EXPECT_TRUE(absl::IsAborted(channel.ShareWords({}).status()));
  });
}

TEST(QueuedTransport, FailsOnlyUnfinishedTransfers) {
  QueuedTransport transport(0, 3);
  const auto sent = transport.Send(2, 7, {});
  EXPECT_FALSE(sent->Test().value());
  EXPECT_EQ(transport.TakeSend(2).value().channel, 7);
  transport.FinishSend(2);
  transport.FailTransfers(2, LostConnection(2, "closed"));
  EXPECT_TRUE(sent->Test().value());
  EXPECT_ERROR(transport.Receive(2, 0, {})->Test(), "lost the connection with process 2");
}

TEST(QueuedTransport, KeepsAMessageUntilItsChannelAsksForIt) {
  QueuedTransport transport(0, 2);
  const auto arrive = [&](int channel, std::string_view text) {
    std::ranges::copy(std::as_bytes(std::span(text)),
                      transport.BeginArrival(1, channel, text.size()).begin());
    transport.FinishArrival(1);
  };
  std::string room = "??";
  const auto receive = [&](int channel) {
    return transport.Receive(1, channel, std::as_writable_bytes(std::span(room)));
  };
  const auto waiting = receive(5);
  arrive(6, "ab");
  EXPECT_FALSE(waiting->Test().value());
  arrive(5, "cd");
  EXPECT_TRUE(waiting->Test().value());
  EXPECT_EQ(room, "cd");
  EXPECT_TRUE(receive(6)->Test().value());
  EXPECT_EQ(room, "ab");
  const auto too_short = receive(5);
  arrive(5, "efg");
  EXPECT_ERROR(too_short->Test(), "disagree about the size");
}

using Variables = std::map<std::string, const char*>;

template <typename Function>
auto With(const Variables& variables, Function function) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value, 1);
  auto result = function();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return result;
}

TEST(Launcher, IsTorchsUnlessAScriptCopiedItsVariablesFromMpirun) {
  const auto torch = [](Variables variables) {
    variables.insert(
        {{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "1"}});
    return With(variables, UnderTorchLauncher);
  };
  EXPECT_TRUE(torch({}));
  EXPECT_FALSE(torch({{"WORLD_SIZE", "1"}}));
  EXPECT_FALSE(With({{"RANK", "1"}, {"WORLD_SIZE", "2"}}, UnderTorchLauncher));
  EXPECT_TRUE(torch({{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}, {"PMIX_RANK", "1"}}));
  EXPECT_FALSE(torch({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALRANKID", "1"}}));
  EXPECT_FALSE(torch({{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "2"}}));
  EXPECT_TRUE(torch({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}}));
  EXPECT_TRUE(torch({{"OMPI_COMM_WORLD_RANK", "1"},
                     {"OMPI_COMM_WORLD_SIZE", "2"},
                     {"TORCHELASTIC_RUN_ID", "a"}}));
}

TEST(Launcher, IsRefusedIfItsProcessesCannotBeJoined) {
  const auto check = [](const Variables& variables) { return With(variables, CheckLauncher); };
  EXPECT_ERROR(check({{"TORCHELASTIC_RUN_ID", "a"}, {"WORLD_SIZE", "2"}, {"PMIX_RANK", "0"}}),
               "torchrun started 2 processes");
  EXPECT_ERROR(check({{"RANK", "1"}, {"WORLD_SIZE", "2"}}), "torch.distributed");
  ASSERT_OK(check({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}}));
  EXPECT_ERROR(check({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "4"}}), "--mpi=pmix");
  ASSERT_OK(check({{"TORCHELASTIC_RUN_ID", "a"}, {"RANK", "0"}, {"WORLD_SIZE", "1"}}));
  ASSERT_OK(check({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"OMPI_COMM_WORLD_SIZE", "2"}}));
  ASSERT_OK(check({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"PMIX_RANK", "0"}}));
}

TEST(Launcher, IsFoundOnlyWithSeveralProcesses) {
  EXPECT_FALSE(FindLaunch());
  setenv("SLURM_PROCID", "3", 1);
  EXPECT_FALSE(FindLaunch());
  setenv("SLURM_STEP_NUM_TASKS", "4", 1);
  EXPECT_THAT(FindLaunch(), testing::Optional(testing::FieldsAre(3, 4)));
  setenv("OMPI_COMM_WORLD_RANK", "0", 1);
  setenv("OMPI_COMM_WORLD_SIZE", "1", 1);
  EXPECT_FALSE(FindLaunch());
}

}  // namespace
}  // namespace lockstep::runtime
