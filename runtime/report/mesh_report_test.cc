// What `inspect` says of plans with a mesh.

#include "runtime/report/inspect.h"
#include "runtime/report/stage_report.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

using testing::ContainsRegex;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

struct Inspected {
  Inspected(const TestProgram& test, const ForecastOptions& options)
      : file(test.WriteAndLoad(TestPath("model.plan")).value()),
        forecast(ForecastMemory(program(), options).value()),
        roofline(EstimateRoofline(program(), forecast, "").value()) {}

  [[nodiscard]] const plan::Program& program() const { return file.program(); }
  [[nodiscard]] std::string Text() const {
    return Inspect(program(), forecast, FirstSizes(program(), forecast).value(), roofline);
  }
  [[nodiscard]] std::vector<AxisTraffic> Axes() const {
    return TrafficByAxis(program(), forecast.assignment.mesh(), roofline.traffic);
  }

  Plan file;
  Forecast forecast;
  Roofline roofline;
};

TEST(MeshReport, ShowsPlacementsAndNotes) {
  TestProgram test = DividedStates(true);
  test.program.notes.push_back(std::make_unique<plan::NoteT>());
  test.program.notes[0]->text = "every rank repeats this sort";
  const std::string text =
      Inspected(test, {.batch_size = 4, .ranks = 12, .mesh = "tensor=3"}).Text();
  EXPECT_THAT(text, HasSubstr("Mesh: 2 replicas of 6 devices"));
  EXPECT_THAT(text, ContainsRegex("columns .* split on axis 1 +replicated"));
  EXPECT_THAT(text, ContainsRegex("rows .* split on axis 0 +stage 1"));
  EXPECT_THAT(text, ContainsRegex("cpu:11 +data 1, pipeline 1, tensor 2"));
  EXPECT_THAT(text, HasSubstr("every rank repeats this sort"));
}

TEST(MeshReport, CountsEachAxissTraffic) {
  // Each stage gathers half of 120 bytes, exchanges a quarter, and gets a halo's row of 24 bytes.
  const std::vector<AxisTraffic> divided = Inspected(DividedStates(true), {.batch_size = 4}).Axes();
  EXPECT_THAT(divided[0].total, FieldsAre(6, 720, 60 + 30 + 24));

  // A replica's 5 rows go forth and back in 3 micro-batches, and then comes the loss.
  const Inspected pipeline(PipelinedRegression(2, 2), {.batch_size = 10, .ranks = 4});
  EXPECT_THAT(pipeline.Axes()[0].total, FieldsAre(2, 16, 12));
  EXPECT_THAT(pipeline.Axes()[1].total, FieldsAre(7, 44, 24));
  EXPECT_THAT(pipeline.Text(), HasSubstr("Collectives: 9 a step"));
}

TEST(MeshReport, FindsThePipelinesIdleShare) {
  constexpr int kStages = 4;
  constexpr int kTrips = 8;
  Inspected inspected(PipelinedRegression(kStages, 1), {.batch_size = kTrips});
  // Every stage works for a second on each micro-batch, just before it sends it back or ends it.
  const auto& commands = *inspected.program().commands();
  for (uint32_t at = 0; at < commands.size(); ++at) inspected.roofline.commands[at].seconds = 0;
  for (uint32_t at = 0; at < commands.size(); ++at) {
    if (commands.Get(at)->action_as_End()) inspected.roofline.commands[at - 2].seconds = kTrips;
  }
  const StageReport report = ReportStages(inspected.program(), inspected.roofline);
  EXPECT_DOUBLE_EQ(report.Idle(), (kStages - 1.0) / (kTrips + kStages - 1));
  EXPECT_THAT(report.stages[0].modules, ElementsAre("tied", "w"));
  EXPECT_EQ(report.stages[0].weight_bytes, 12);
}

TEST(MeshReport, NamesEachStagesOutermostModules) {
  TestProgram test = DividedStates(true);
  auto& states = test.program.states;
  states[1]->names = {"net.layers.2.b.weight", "net.head.weight"};
  states[2]->names = {"net.layers.0.a.weight", "net.layers.0.b.weight", "net.layers.1.a.weight",
                      "net.layers.2.a.weight"};
  states[2]->stage = 0;
  const Inspected inspected(test, {});
  const StageReport report = ReportStages(inspected.program(), inspected.roofline);
  EXPECT_THAT(report.stages[0].modules, ElementsAre("net.layers.0-1", "net.layers.2.a"));
  EXPECT_THAT(report.stages[1].modules, ElementsAre("net.head", "net.layers.2.b"));
}

TEST(MeshReport, PredictsAVeryLongPipeline) {
  const auto peak = [](int64_t rows) {
    const Inspected inspected(PipelinedRegression(3, 16), {.batch_size = rows});
    return inspected.forecast.ranks[0].stats.peak_in_use - 20 * rows;  // less the inputs
  };
  EXPECT_EQ(peak(16 * 4096), peak(16 * 16));
}

}  // namespace
}  // namespace lockstep::runtime
