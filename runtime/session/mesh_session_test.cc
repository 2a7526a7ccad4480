// Sessions whose ranks lie on a mesh.

#include <numeric>

#include "runtime/executor/predict_memory.h"
#include "runtime/plan/stages.h"
#include "runtime/session/choose_mesh.h"
#include "runtime/session/job_batches.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/session.h"
#include "runtime/session/weights.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/jobs.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::FieldsAre;
using testing::FloatNear;
using testing::Pointwise;

Plan Load(const TestProgram& test, const std::string& name = "model.plan") {
  return test.WriteAndLoad(TestPath(name)).value();
}

std::unique_ptr<Session> Open(const Plan& plan, Job& job, int devices, std::string_view mesh = "",
                              std::string_view split = "") {
  const auto assignment = DeviceAssignment::Join(job, CpuList(devices), split, plan::Backend::Cpu,
                                                 ChooseMesh(plan.program(), mesh).value());
  return Session::Create(plan, {.assignment = assignment.value(), .job = &job}).value();
}

std::vector<float> Output(Session& session, uint32_t index) {
  return ValuesOf<float>(
      session.ReadOutput(*session.program().outputs()->Get(index)).value().bytes);
}

std::vector<float> State(Session& session, Job& job, std::string_view name) {
  return ValuesOf<float>(GatherState(session, job, *FindState(session.program(), name))->bytes);
}

TEST(ChooseMesh, ResizesOnlyWhatThePlanCan) {
  const Plan divided = Load(DividedStates(true));
  EXPECT_EQ(FormatReplica(*ChooseMesh(divided.program(), "")), "tensor=2,pipeline=2");
  EXPECT_EQ(FormatReplica(*ChooseMesh(divided.program(), "context=2,tensor=3,pipeline=2")),
            "tensor=3,context=2,pipeline=2");
  EXPECT_ERROR(ChooseMesh(divided.program(), "pipeline=3"), "was cut into 2 stages");
  EXPECT_ERROR(ChooseMesh(divided.program(), "data=2"), "cannot set the data axis");
  EXPECT_ERROR(ChooseMesh(divided.program(), "tensor=2,tensor=3"), "names tensor twice");
  for (const char* nonsense : {"tensor", "tensor=0", "tensor=2,", "width=2", "tensor=9999"})
    EXPECT_ERROR(ChooseMesh(divided.program(), nonsense), "needs a list such as");
  EXPECT_ERROR(ChooseMesh(Load(Counting(), "plain.plan").program(), "tensor=2"),
               "the plan has no tensor axis; compile it with --mesh tensor=2");
}

TEST(DeviceAssignment, GivesEachReplicaAShare) {
  const auto parse = [](int devices, std::string_view split) {
    return DeviceAssignment::Parse(CpuList(devices), split, plan::Backend::Cpu, {.tensor = 2});
  };
  EXPECT_EQ(parse(0, "")->ranks(), 2);
  EXPECT_THAT(parse(4, "1,3")->Split(8),
              ElementsAre(FieldsAre(0, 2), FieldsAre(0, 2), FieldsAre(2, 6), FieldsAre(2, 6)));
  EXPECT_ERROR(parse(3, ""), "the mesh tensor=2 takes 2 devices, but there are 3");
  EXPECT_ERROR(parse(4, "1,1,1,1"), "4 shares for 2 replicas of 2 devices");
}

TEST(Verifier, RefusesStagesThatDoNotGoTogether) {
  const auto broken = [](const std::function<void(plan::ProgramT&)>& change) {
    TestProgram test = PipelinedRegression(2, 1);
    change(test.program);
    return test.Write(TestPath("broken.plan"));
  };
  const auto first = [](plan::ProgramT& program, plan::Action action) -> plan::ActionUnion& {
    return (*std::ranges::find(program.commands, action, [](auto& c) { return c->action.type; }))
        ->action;
  };
  using enum plan::Action;
  EXPECT_ERROR(broken([](auto& p) { p.states[0]->stage = 1; }), "is a state of another stage");
  EXPECT_ERROR(broken([](auto& p) { p.states[0]->rows = 3; }), "does not suit its shape");
  EXPECT_ERROR(broken([](auto& p) { p.mesh->stages[0] = 1; }), "do not divide its commands");
  EXPECT_ERROR(broken([](auto& p) { p.commands.pop_back(); }), "stage 1: it has no Commit");
  EXPECT_ERROR(broken([&](auto& p) { first(p, Send).AsSend()->stage = 0; }), "its own stage");
  EXPECT_ERROR(broken([&](auto& p) { first(p, Send).AsSend()->early = false; }),
               "stage 0 sends more tensors than stage 1 receives");
  EXPECT_ERROR(broken([&](auto& p) { first(p, AllReduce).Set(plan::TurnT{}); }), "the one Turn");
  EXPECT_ERROR(broken([&](auto& p) { first(p, AllReduce).Set(plan::GuardT{}); }), "other guards");
  EXPECT_ERROR(
      broken([&](auto& p) { first(p, AllReduce).AsAllReduce()->over = plan::MeshAxis::Tensor; }),
      "no groups along its axis");
}

void ExpectTrainsAsOneDevice(const Plan& plain, Session& session, Job& job) {
  Job alone;
  const auto reference = Open(plain, alone, 1);
  for (const int64_t rows : {9, 1, 4, 12}) {
    const TensorSet batch = RegressionRows(rows, rows);
    ASSERT_OK(reference->Step(batch.tensors));
    ASSERT_OK(session.Step(batch.tensors));
    EXPECT_THAT(Output(session, 0), Pointwise(FloatNear(1e-2), Output(*reference, 0)));
    EXPECT_THAT(State(session, job, "w"),
                Pointwise(FloatNear(1e-4), State(*reference, alone, "w")));
  }
}

TEST(Pipeline, TrainsAsOneDeviceDoes) {
  const Plan plain = Load(Regression(true), "plain.plan");
  for (const auto& [stages, micro_batch, replicas] :
       {std::tuple(2, 1, 1), std::tuple(4, 2, 1), std::tuple(3, 2, 2), std::tuple(2, 100, 2)}) {
    const Plan plan = Load(PipelinedRegression(stages, micro_batch));
    Job alone;
    ExpectTrainsAsOneDevice(plain, *Open(plan, alone, stages * replicas), alone);
  }
}

TEST(Pipeline, SpansProcessesThatHoldPartsOfReplicas) {
  const Plan plain = Load(Regression(true), "plain.plan");
  const Plan plan = Load(PipelinedRegression(3, 2));
  OnProcesses(3, [&](Job& job) {
    ExpectTrainsAsOneDevice(plain, *Open(plan, job, (std::array{1, 4, 1})[job.process()]), job);
  });
}

TEST(Pipeline, AFailedStepChangesNothingAndLeavesNothing) {
  TestProgram test = PipelinedRegression(3, 1);
  // The last stage, which has the last Repeat, now fails at its third micro-batch.
  auto& commands = test.program.commands;
  plan::RequireT require;
  require.condition = std::make_unique<plan::ConditionT>();
  require.condition->text = "offset <= 1";
  auto& sizes = test.program.sizes;
  sizes.emplace_back(plan::SizeOp::Symbol, 1, 0);
  sizes.emplace_back(plan::SizeOp::Constant, 1, 0);
  sizes.emplace_back(plan::SizeOp::LessEqual, sizes.size() - 2, sizes.size() - 1);
  require.condition->holds = sizes.size() - 1;
  const auto repeat = std::find_if(commands.rbegin(), commands.rend(),
                                   [](auto& command) { return command->action.AsRepeat(); });
  (*commands.insert(repeat.base(), std::make_unique<plan::CommandT>()))
      ->action.Set(std::move(require));
  const Plan plan = Load(test);
  Job alone;
  const auto session = Open(plan, alone, 3);
  ASSERT_OK(session->Step(RegressionRows(0, 2).tensors));
  const std::vector<float> before = State(*session, alone, "w");
  const int64_t in_use = session->memory(0).in_use;

  EXPECT_ERROR(session->Step(RegressionRows(0, 8).tensors), "the model needs offset <= 1");
  TensorSet bad = RegressionRows(0, 2);
  bad.Keep("y", Longs({2}, {0, 12}));
  EXPECT_ERROR(session->Step(bad.tensors), "label 12 is out of range");
  EXPECT_EQ(State(*session, alone, "w"), before);
  ASSERT_OK(session->Step(RegressionRows(0, 2).tensors));
  EXPECT_EQ(session->memory(0).in_use, in_use);
}

TEST(Pipeline, PredictsEachStagesMemory) {
  const Plan plan = Load(PipelinedRegression(3, 40));
  for (const int64_t rows : {30, 81, 1001}) {
    Job alone;
    const auto session = Open(plan, alone, 3);
    ASSERT_OK(session->Step(RegressionRows(0, rows).tensors));
    const DeviceAssignment& assignment = session->assignment();
    for (int rank = 0; rank < 3; ++rank) {
      const auto predicted =
          PredictMemory(plan.program(), {{{rows, 0, 0, 0}}, {0, rows}, assignment.PlaceOf(rank)},
                        **assignment.OpenModel(rank));
      ASSERT_OK(predicted);
      const MemoryStats& real = session->memory(rank);
      EXPECT_EQ(predicted->stats.peak_in_use, real.peak_in_use);
      EXPECT_EQ(predicted->stats.peak_needed, real.peak_needed);
      EXPECT_EQ(predicted->stats.allocations, real.allocations);
    }
  }
}

TEST(DividedStates, AreWholeInMeaningOnEveryMesh) {
  const Plan plan = Load(DividedStates(true));
  for (const auto& [mesh, devices] : {std::pair("tensor=1", 2), std::pair("", 8),
                                      std::pair("tensor=4", 8), std::pair("context=2", 8)}) {
    SCOPED_TRACE(mesh);
    Job alone;
    const auto session = Open(plan, alone, devices, mesh);
    EXPECT_EQ(State(*session, alone, "rows"), CountingFrom(200, 6));
    EXPECT_EQ(State(*session, alone, "moment"), CountingFrom(400, 12));

    std::vector<float> columns = CountingFrom(100, 30);
    std::iota(columns.begin() + 7, columns.begin() + 26, 0.5F);
    ASSERT_OK(session->WriteState(*FindState(plan.program(), "columns"), 28,
                                  std::as_bytes(std::span(columns).subspan(7, 19))));
    ASSERT_OK(session->Step({{"x", Longs({3}, {7, 8, 9}).view()}}));
    EXPECT_THAT(ValuesOf<int64_t>(session->ReadOutput(*plan.program().outputs()->Get(0))->bytes),
                ElementsAre(7, 8, 9));
    EXPECT_EQ(Output(*session, 1), columns);
    std::vector<float> halo(columns.begin() + 6, columns.begin() + 12);
    halo.insert(halo.end(), columns.begin() + 21, columns.begin() + 27);
    EXPECT_EQ(Output(*session, 2), halo);
    const size_t exchanged = session->assignment().mesh().tensor == 1 ? 30 : 15;
    EXPECT_THAT(Output(*session, 3), ElementsAreArray(columns.data(), exchanged));
  }
}

TEST(DividedStates, AreLoadedFromOnlyTheBytesThatTheProcessHolds) {
  const Plan plan = Load(DividedStates(true));
  std::vector<int16_t> values(30);
  std::iota(values.begin(), values.end(), 0);
  const Tensor columns = MakeTensor(plan::DType::I16, {2, 5, 3}, values);
  const Tensor rows = Floats({3, 2}, CountingFrom(50, 6));
  const Tensor whole = Floats({4}, CountingFrom(60, 4));
  OnProcesses(4, [&](Job& job) {
    const auto session = Open(plan, job, 1);
    int64_t read_of_rows = 0;
    ASSERT_OK(LoadWeights(
        *session, {{"columns", columns.view()}, {"rows", rows.view()}, {"tied", whole.view()}},
        [&](std::span<const std::byte> read) {
          if (read.data() >= rows.bytes.data() && read.data() < rows.bytes.data() + 24)
            read_of_rows += std::ssize(read);
        }));
    EXPECT_EQ(read_of_rows, (std::array{0, 0, 16, 8})[job.process()]);
    EXPECT_EQ(State(*session, job, "columns"), CountingFrom(0, 30));
    EXPECT_EQ(State(*session, job, "rows"), CountingFrom(50, 6));
    EXPECT_TRUE(*HoldsValue(*session, *FindState(plan.program(), "rows"), rows.view()));
  });
}

TEST(DividedStates, AreAliasedOnlyIfDividedAlike) {
  const Plan plan = Load(DividedStates(true));
  TestProgram moved = DividedStates(true);
  moved.program.states[1]->stage = 0;
  const std::array later = {Load(DividedStates(false), "plain.plan"), Load(moved, "moved.plan"),
                            Load(PipelinedRegression(3, 1), "long.plan"),
                            Load(DividedStates(true), "alike.plan")};
  Job alone;
  const auto session = Open(plan, alone, 4);
  const auto add = [&](const Plan& other) {
    const auto aliases = AliasesByName(other.program(), plan.program());
    return session->Add(other, aliases.value_or(StateAliases()), 0);
  };
  EXPECT_ERROR(add(later[0]), "'columns' is divided along the tensor axis in another way");
  EXPECT_ERROR(add(later[1]), "it has 'rows' in stage 0, but the training plan has it in stage 1");
  EXPECT_ERROR(add(later[2]),
               "3 stages, but the devices are arranged in 2; compile it with --like");
  ASSERT_OK(add(later[3]));
}

// The first three processes hold two replicas between them, and the last holds one.
TEST(JobBatches, ArePooledByTheProcessesOfAReplica) {
  const Plan plan = Load(DividedStates(true));
  const plan::Output& copy = *plan.program().outputs()->Get(0);
  const std::vector<std::vector<int64_t>> brought = {{1, 2}, {}, {3}, {4, 5}};
  OnProcesses(4, [&](Job& job) {
    const int process = job.process();
    const auto session = Open(plan, job, (std::array{1, 2, 1, 2})[process], "tensor=1");
    const std::vector<Pool>& pools = session->assignment().pools();
    const Tensor x = Longs({std::ssize(brought[process])}, brought[process]);
    const TensorMap own = {{"x", x.view()}};
    const auto batch = JoinBatches(job, plan.program(), x.bytes.empty() ? nullptr : &own, pools);
    ASSERT_OK(batch);
    EXPECT_THAT(batch->part.own, process < 3 ? FieldsAre(0, 3) : FieldsAre(3, 2));
    ASSERT_OK(session->Step(batch->contents.tensors, {batch->part}));

    const Tensor held = session->ReadOutput(copy).value();
    const auto mine = TakeOwnRows(job, pools[process], plan.program(), copy, held, x.shape[0]);
    EXPECT_EQ(ValuesOf<int64_t>(mine->bytes), brought[process]);
    const auto whole = GatherOutput(job, plan.program(), copy, held, /*own_data=*/false);
    if (process == 0)
      EXPECT_THAT(ValuesOf<int64_t>(whole->at(0).bytes), ElementsAre(1, 2, 3, 4, 5));
  });
}

}  // namespace
}  // namespace lockstep::runtime
