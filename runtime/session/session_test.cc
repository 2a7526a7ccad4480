#include "runtime/session/session.h"

#include "runtime/executor/predict_memory.h"
#include "runtime/io/safetensors.h"
#include "runtime/session/weights.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

constexpr std::string_view kThree = "cpu:0,cpu:1,cpu:2";

std::vector<int64_t> Counts(std::string_view devices, std::string_view split, int64_t rows) {
  std::vector<int64_t> counts;
  for (const RowRange& range : DeviceAssignment::Parse(devices, split)->Split(rows)) {
    counts.push_back(range.count);
  }
  return counts;
}

TEST(DeviceAssignment, SplitsByLargestRemainders) {
  EXPECT_THAT(Counts(kThree, "", 8), ElementsAre(3, 3, 2));
  EXPECT_THAT(Counts(kThree, "0,1,3", 7), ElementsAre(0, 2, 5));
  EXPECT_THAT(Counts(kThree, "0,1,3", 1), ElementsAre(0, 0, 1));
}

TEST(DeviceAssignment, RefusesNonsense) {
  EXPECT_ERROR(DeviceAssignment::Parse("cuda:1", ""), "cannot use cuda:1: ");
  EXPECT_ERROR(DeviceAssignment::Parse("cpu:0,cpu:0", ""), "listed twice");
  EXPECT_ERROR(DeviceAssignment::Parse("cpu:0,", ""), "'' is not a device");
  EXPECT_ERROR(DeviceAssignment::Parse("cpu:-1", ""), "is not a device");
  EXPECT_ERROR(DeviceAssignment::Parse(kThree, "1,2"), "2 shares for 3 devices");
  EXPECT_ERROR(DeviceAssignment::Parse(kThree, "1,0.5,1"), "'0.5' is not a share");
  EXPECT_ERROR(DeviceAssignment::Parse(kThree, "0,0,0"), "every share");
}

class SessionTest : public testing::Test {
 protected:
  absl::Status Open(const TestProgram& test, std::string_view devices = "cpu:0",
                    std::string_view split = "", std::optional<int64_t> limit = std::nullopt) {
    session_ = nullptr;
    plan_ = std::make_unique<Plan>(test.WriteAndLoad(TestPath("model.plan")).value());
    auto session =
        Session::Create(*plan_, {*DeviceAssignment::Parse(devices, split), /*seed=*/42, limit});
    if (session.ok()) session_.swap(*session);
    return session.status();
  }

  template <typename T>
  std::vector<T> Output(uint32_t index) {
    return ValuesOf<T>(session_->ReadOutput(*plan_->program().outputs()->Get(index)).value().bytes);
  }

  std::vector<float> Weight() {
    std::vector<float> w(3);
    EXPECT_TRUE(
        session_
            ->ReadState(*plan_->program().states()->Get(0), 0, std::as_writable_bytes(std::span(w)))
            .ok());
    return w;
  }

  // A step on four good rows, with one input replaced.
  absl::Status StepWith(const std::string& name, Tensor tensor) {
    TensorSet batch = RegressionRows(0, 4);
    batch.Keep(name, std::move(tensor));
    return session_->Step(batch.tensors);
  }

  absl::Status StepOnCounts(const std::vector<int64_t>& counts) {
    return session_->Step({{"counts", Longs({std::ssize(counts)}, counts).view()}});
  }

  std::unique_ptr<Plan> plan_;
  std::unique_ptr<Session> session_;
};

TEST_F(SessionTest, TrainsAlikeOnEveryLayout) {
  for (const auto& [devices, split] : std::vector<std::pair<std::string_view, std::string_view>>{
           {"cpu:0", ""},
           {"cpu:0,cpu:1", ""},
           {kThree, "0,1,3"},
           {"cpu:0,cpu:1,cpu:2,cpu:5,cpu:4", ""}}) {
    SCOPED_TRACE(devices);
    ASSERT_OK(Open(Regression(true), devices, split));
    std::vector<float> w = {1, 0, -1};
    for (const int64_t rows : {8, 1, 5, 5}) {
      const TensorSet batch = RegressionRows(rows, rows);
      const auto x = ValuesOf<float>(batch.tensors.at("x").bytes);
      const auto y = ValuesOf<int64_t>(batch.tensors.at("y").bytes);
      std::vector<float> prediction(rows);
      for (int i = 0; i < 3 * rows; ++i) prediction[i / 3] += x[i] * w[i % 3];
      float loss = 0;
      for (int row = 0; row < rows; ++row) {
        const float error = prediction[row] - static_cast<float>(y[row]);
        loss += error * error;
        for (int i = 0; i < 3; ++i) w[i] -= 0.01F * x[3 * row + i] * error;
      }
      ASSERT_OK(session_->Step(batch.tensors));
      EXPECT_THAT(Output<float>(0), ElementsAre(FloatNear(loss, 1e-3)));
      EXPECT_THAT(Output<float>(1), Pointwise(FloatNear(1e-5), prediction));
      EXPECT_THAT(Weight(), Pointwise(FloatNear(1e-5), w));
    }
  }
}

TEST_F(SessionTest, ABadLabelOnOneRankChangesNothing) {
  ASSERT_OK(Open(Regression(true), kThree));
  EXPECT_EQ(ErrorOf(StepWith("y", Longs({4}, {0, 1, 12, -5}))),
            "model.py:41: label 12 is out of range [0, 10) (from input 'y', in module 'head')");
  EXPECT_THAT(Weight(), ElementsAre(1, 0, -1));
  ASSERT_OK(session_->CheckStatesIntact());
  ASSERT_OK(session_->Step(RegressionRows(0, 4).tensors));
}

TEST_F(SessionTest, ChecksTheBatchFirst) {
  ASSERT_OK(Open(Regression(true)));
  EXPECT_ERROR(session_->Step({{"image", {}}}),
               "input 'x' is missing: the data has 'image', and the plan wants 'x', 'y'");
  EXPECT_ERROR(StepWith("y", Longs({4, 1}, {0, 1, 2, 3})),
               "input 'y' has shape [4, 1], but the plan wants [n]");
  EXPECT_ERROR(StepWith("x", Floats({4, 1}, {0, 1, 2, 3})), "axis 1 was fixed at export");
  EXPECT_ERROR(StepWith("y", Longs({2}, {0, 1})), "input 'x' has 4 rows, but input 'y' has 2");
  EXPECT_ERROR(StepWith("y", Floats({4}, {0, 1, 2.5, 3})), "input 'y': it is float32 where int64");
  EXPECT_ERROR(session_->Step(RegressionRows(0, 0).tensors), "the batch is empty");
  EXPECT_EQ(ErrorOf(session_->Step(RegressionRows(0, 101).tensors)),
            "model.py:7: the model needs n <= 100, but n = 101 "
            "(a table is that long, in module 'head')");
  EXPECT_THAT(Weight(), ElementsAre(1, 0, -1));
}

TEST_F(SessionTest, ConvertsInputs) {
  ASSERT_OK(Open(Regression(false)));
  ASSERT_OK(session_->Step(RegressionRows(0, 4).tensors));
  const std::vector<float> loss = Output<float>(0);
  ASSERT_OK(StepWith("y", MakeTensor<uint8_t>(plan::DType::U8, {4}, {0, 1, 2, 3})));
  EXPECT_EQ(Output<float>(0), loss);
}

TEST_F(SessionTest, FollowsSizesThatTheDataDecides) {
  ASSERT_OK(Open(Counting(), kThree));
  ASSERT_OK(StepOnCounts({1, 2, 0, 2}));
  EXPECT_THAT(Output<int64_t>(0), ElementsAre(0, 1, 2, 300, 301));
  EXPECT_THAT(Output<int64_t>(1), ElementsAre(1, 2, 0, 2));
  EXPECT_THAT(Output<int64_t>(2), ElementsAre(42));

  EXPECT_ERROR(StepOnCounts({1, 1, 51}), "the model needs kept <= 50, but kept = 51");
  EXPECT_ERROR(StepOnCounts({1, INT64_MAX / 2, 1}), "too large to count");
  ASSERT_OK(StepOnCounts({0}));
  EXPECT_THAT(Output<int64_t>(0), testing::IsEmpty());
}

TEST_F(SessionTest, AssignsEachRanksRows) {
  ASSERT_OK(Open(Matching(), kThree, "1,0,1"));
  const Tensor cost = Floats({2, 2, 2}, {1, 2, 1, 9, 5, 4, 0, 0});
  ASSERT_OK(session_->Step({{"cost", cost.view()}, {"count", Longs({2}, {2, 1}).view()}}));
  EXPECT_THAT(Output<int64_t>(0), ElementsAre(1, 0, 1, 0));
  EXPECT_EQ(ErrorOf(session_->Step({{"cost", cost.view()}, {"count", Longs({2}, {2, -1}).view()}})),
            "model.py:30: cannot assign row 1: its count of targets is -1 (in module 'head')");

  TestProgram late = Matching();
  std::swap(late.program.commands[1], late.program.commands[2]);
  EXPECT_ERROR(late.Write(TestPath("late.plan")), "it may fail on the data after Commit");
}

TEST_F(SessionTest, RefusesABatchThatOneRankCannotHold) {
  ASSERT_OK(Open(Regression(true), kThree, "0,0,1", /*limit=*/2600));
  EXPECT_ERROR(session_->Step(RegressionRows(0, 100).tensors), "on cpu:2, above the limit");
  EXPECT_THAT(Weight(), ElementsAre(1, 0, -1));
}

TEST_F(SessionTest, PredictsItsPeakAndThenAsksForNoMoreMemory) {
  ASSERT_OK(Open(Regression(true), kThree, "0,1,3"));
  ASSERT_OK(session_->Step(RegressionRows(0, 100).tensors));
  const int64_t requests = session_->memory(2).system_requests;
  for (const int64_t rows : {100, 7, 100})
    ASSERT_OK(session_->Step(RegressionRows(0, rows).tensors));
  EXPECT_EQ(session_->memory(2).system_requests, requests);

  const DeviceAssignment& assignment = session_->assignment();
  for (int rank = 0; rank < 3; ++rank) {
    const auto predicted = PredictMemory(
        plan_->program(), {{{100, 0}}, assignment.Split(100)[rank], assignment.PlaceOf(rank)},
        **assignment.OpenDevice(rank));
    ASSERT_OK(predicted);
    EXPECT_EQ(predicted->stats.peak_in_use, session_->memory(rank).peak_in_use);
    EXPECT_EQ(predicted->stats.peak_reserved, session_->memory(rank).peak_reserved);
  }
}

TEST_F(SessionTest, SavesAndLoadsWeightsByName) {
  ASSERT_OK(Open(Regression(true)));
  ASSERT_OK(session_->Step(RegressionRows(0, 4).tensors));
  const std::vector<float> trained = Weight();
  ASSERT_OK(SaveWeights(*session_, TestPath("weights")));
  const auto file = TensorFile::Open(TestPath("weights"));
  ASSERT_THAT(NamesOf(file->tensors()), ElementsAre("seen", "tied.w", "w"));

  ASSERT_OK(Open(Regression(false), kThree));
  const Tensor other = Floats({3}, {7, 8, 9});
  TensorMap tensors = file->tensors();
  tensors["w"] = other.view();
  EXPECT_ERROR(LoadWeights(*session_, tensors), "'w' and 'tied.w' are tied");
  tensors["w"].shape = {3, 1};
  EXPECT_ERROR(LoadWeights(*session_, tensors), "'w' has shape [3, 1], but the plan wants [3]");
  EXPECT_ERROR(LoadWeights(*session_, {{"w", other.view()}}), "a weight is missing: 'seen'");
  EXPECT_THAT(Weight(), ElementsAre(1, 0, -1));

  tensors.erase("w");
  tensors["extra"] = other.view();
  EXPECT_THAT(LoadWeights(*session_, tensors).value(), ElementsAre("extra"));
  ASSERT_OK(session_->Step({{"x", Floats({3, 3}, {1, 0, 0, 0, 1, 0, 0, 0, 1}).view()},
                            {"y", Longs({3}, {0, 0, 0}).view()}}));
  EXPECT_EQ(Output<float>(1), trained);
}

TEST_F(SessionTest, RefusesAPlanForAnotherProcessor) {
  TestProgram test = Regression(true);
  test.program.target->features = {"avx4096"};
  EXPECT_ERROR(Open(test), "lacks avx4096; `lockstep compile old.plan");
}

}  // namespace
}  // namespace lockstep::runtime
