// Sessions in the processes of a job.

#include "runtime/session/cores.h"
#include "runtime/session/job_batches.h"
#include "runtime/session/job_outputs.h"
#include "runtime/session/session.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/jobs.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

TEST(Cores, AreSharedByTheRanksThatMayRunOnThem) {
  const std::vector<bool> all(6, true);
  const std::vector<bool> low = {true, true, true, true, false, false};
  const std::vector<bool> high = {false, false, false, false, true, true};
  EXPECT_EQ(CoresARank({{{0, 1, all}, {0, 2, all}}}, 0), 2);
  EXPECT_EQ(CoresARank({{{0, 1, all}, {1, 2, all}}}, 0), 6);
  EXPECT_EQ(CoresARank({{{0, 2, low}, {0, 1, high}}}, 0), 2);
  EXPECT_EQ(CoresARank({{{0, 2, low}, {0, 3, high}}}, 1), 0);
}

TEST(DeviceAssignment, SpansAJob) {
  OnProcesses(2, [](Job& job) {
    const std::string_view devices = job.process() == 0 ? "cpu:0" : "cpu:0,cpu:1";
    EXPECT_ERROR(DeviceAssignment::Join(job, devices, "1,1"),
                 "2 shares for 3 devices in 2 processes");
    const DeviceAssignment assignment = DeviceAssignment::Join(job, devices, "0,1,3").value();
    if (job.process() == 0) {
      EXPECT_THAT(assignment.Split(8), ElementsAre(FieldsAre(0, 0)));
      EXPECT_ERROR(assignment.SplitOwn({0, 4}), "no share");
    } else {
      EXPECT_THAT(assignment.Split(8), ElementsAre(FieldsAre(0, 2), FieldsAre(2, 6)));
      EXPECT_THAT(assignment.SplitOwn({5, 4}).value(),
                  ElementsAre(FieldsAre(5, 1), FieldsAre(6, 3)));
    }
  });
}

TEST(JobSession, TreatsOwnRowsAsPartsOfOneBatch) {
  const Plan plan = Counting().WriteAndLoad(TestPath("model.plan")).value();
  const plan::Program& program = plan.program();
  OnProcesses(3, [&](Job& job) {
    const auto session =
        Session::Create(
            plan, {.assignment = *DeviceAssignment::Join(job, "cpu:0,cpu:1", ""), .job = &job})
            .value();
    const Tensor counts = job.process() == 0 ? Longs({3}, {1, 1, 2}) : Longs({1}, {3});
    const TensorMap own = {{"counts", counts.view()}};
    const OwnBatch batch = JoinBatches(job, program, job.process() == 1 ? nullptr : &own).value();
    ASSERT_OK(session->Step(batch.contents.tensors, {batch.part}));
    EXPECT_EQ(session->rows(), 4);
    EXPECT_THAT(ValuesOf<int64_t>(session->ReadOutput(*program.outputs()->Get(1))->bytes),
                ElementsAre(1, 1, 2, 3));

    const plan::Output& numbers = *program.outputs()->Get(0);
    const auto whole =
        GatherOutput(job, program, numbers, *session->ReadOutput(numbers), false).value();
    ASSERT_EQ(whole.size(), job.process() == 0 ? 1U : 0U);
    if (job.process() != 0) return;
    EXPECT_THAT(ValuesOf<int64_t>(whole[0].bytes), ElementsAre(0, 1, 200, 201, 300, 301, 302));
  });
}

// The inputs are x [n, t], and y, which has no batch axis.
Plan WithLengths(bool ragged) {
  TestProgram test = Regression(false);
  test.program.symbols.push_back(std::make_unique<plan::SymbolT>(
      plan::SymbolT{.name = "t", .input = 0, .axis = 1, .ragged = ragged}));
  test.program.inputs[0]->shape[1]->size = test.program.sizes.size();
  test.program.sizes.emplace_back(plan::SizeOp::Symbol, test.program.symbols.size() - 1, 0);
  test.program.inputs[1]->batch_axis = -1;
  return test.WriteAndLoad(TestPath(ragged ? "ragged.plan" : "even.plan")).value();
}

TEST(JobBatches, DifferOnlyWhereThePlanAllows) {
  const Plan even = WithLengths(false);
  const Plan ragged = WithLengths(true);
  OnProcesses(3, [&](Job& job) {
    const Tensor x = job.process() == 1 ? Floats({1, 2}, {1, 2}) : Floats({1, 1}, {3});
    const Tensor y = Longs({2}, {7, 8});
    TensorMap own = {{"x", x.view()}, {"y", y.view()}};
    EXPECT_EQ(ErrorOf(JoinBatches(job, even.program(), &own)),
              "the processes disagree about axis 1 of input 'x': it is 1 on processes 0 and 2; 2 "
              "on process 1\nnote: pad them alike, or let them differ: lockstep compile --ragged "
              "x=1");
    const std::vector<Pool> pools = {{0, 2}, {0, 2}, {2, 1}};
    EXPECT_ERROR(JoinBatches(job, ragged.program(), &own, pools),
                 "parts of one replica disagree about axis 1 of input 'x'");
    EXPECT_ERROR(RequireSameBatch(job, ragged.program(), own),
                 "input 'x' has shape [1, 1] on processes 0 and 2; shape [1, 2] on process 1");

    const auto batch = JoinBatches(job, ragged.program(), job.process() == 0 ? nullptr : &own);
    ASSERT_OK(batch);
    EXPECT_EQ(batch->contents.tensors.at("x").shape,
              job.process() == 0 ? (std::vector<int64_t>{0, 2}) : x.shape);
    EXPECT_THAT(ValuesOf<int64_t>(batch->contents.tensors.at("y").bytes), ElementsAre(7, 8));

    const Tensor other = Longs({2}, {7, 9});
    if (job.process() == 2) own["y"] = other.view();
    EXPECT_ERROR(JoinBatches(job, ragged.program(), &own), "'y' has no batch axis, so it must be");
  });
}

}  // namespace
}  // namespace lockstep::runtime
