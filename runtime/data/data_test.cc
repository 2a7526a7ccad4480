#include "runtime/data/dataset.h"
#include "runtime/data/output_collector.h"
#include "runtime/data/prefetcher.h"
#include "runtime/data/shuffle.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

using testing::ElementsAre;

Plan Load(const TestProgram& test) { return test.WriteAndLoad(TestPath("model.plan")).value(); }

std::vector<int64_t> Labels(const absl::StatusOr<Batch>& batch) {
  return ValuesOf<int64_t>(batch.value().contents.tensors.at("y").bytes);
}

TEST(Permutation, DependsOnlyOnSeedAndEpoch) {
  // Changing this order would change the result of every shuffled run.
  EXPECT_THAT(Permutation(8, 1, 0), ElementsAre(5, 3, 0, 4, 6, 1, 7, 2));
  EXPECT_NE(Permutation(8, 1, 0), Permutation(8, 1, 1));
  EXPECT_NE(Permutation(8, 1, 0), Permutation(8, 0, 1));
}

TEST(Dataset, CutsWholeArraysAndKeepsTheShortBatch) {
  const Plan plan = Load(Regression(true));
  ASSERT_OK(WriteSafetensors(TestPath("data"), RegressionRows(0, 7).tensors));
  EXPECT_ERROR(Dataset::Open(TestPath("data"), plan.program(), {}), "7 rows; say how many");
  const auto dataset = Dataset::Open(TestPath("data"), plan.program(), {.batch_size = 3});
  ASSERT_OK(dataset);
  EXPECT_EQ((*dataset)->items(), 7);
  EXPECT_THAT(Labels((*dataset)->Read(5)), ElementsAre(6));
  EXPECT_THAT(Labels((*dataset)->Read(1)), ElementsAre(3, 4, 5));
  EXPECT_THAT((*dataset)->Read(1)->origin, testing::EndsWith("data, rows 3 to 5"));
}

TEST(Dataset, CutsAlongEachInputsOwnBatchAxis) {
  TestProgram test = Regression(true);
  test.program.inputs[0]->batch_axis = 1;
  const Plan plan = Load(test);
  ASSERT_OK(WriteSafetensors(TestPath("data"), {{"x", Floats({2, 3}, {0, 1, 2, 3, 4, 5}).view()},
                                                {"y", Floats({3}, {7, 8, 9}).view()}}));
  const auto batch = (*Dataset::Open(TestPath("data"), plan.program(), {.batch_size = 2}))->Read(0);
  ASSERT_OK(batch);
  EXPECT_THAT(ValuesOf<float>(batch->contents.tensors.at("x").bytes), ElementsAre(0, 1, 3, 4));
  EXPECT_THAT(Labels(batch), ElementsAre(7, 8));
}

TEST(Dataset, ShufflesEachEpochAndReachesAnyBatchDirectly) {
  const Plan plan = Load(Regression(true));
  ASSERT_OK(WriteSafetensors(TestPath("data"), RegressionRows(0, 10).tensors));
  const DataOptions options{.batch_size = 4, .shuffle = true, .seed = 3};
  const auto in_order = *Dataset::Open(TestPath("data"), plan.program(), options);
  Prefetcher batches(*in_order, 0, 1000);
  for (int64_t epoch = 0; epoch < 30; ++epoch) {
    std::vector<int64_t> seen;
    for (int64_t number = 3 * epoch; number < 3 * epoch + 3; ++number) {
      const std::vector<int64_t> labels = Labels(batches.Next());
      EXPECT_EQ(labels,
                Labels((*Dataset::Open(TestPath("data"), plan.program(), options))->Read(number)));
      seen.insert(seen.end(), labels.begin(), labels.end());
    }
    EXPECT_EQ(seen, Permutation(10, 3, epoch));
  }
}

TEST(Dataset, TakesAFoldersFilesInNameOrder) {
  const Plan plan = Load(Regression(true));
  std::filesystem::create_directory(TestPath("data"));
  EXPECT_ERROR(Dataset::Open(TestPath("data"), plan.program(), {}), "holds no .safetensors");
  ASSERT_OK(WriteSafetensors(TestPath("data/b.safetensors"), RegressionRows(5, 1).tensors));
  ASSERT_OK(WriteSafetensors(TestPath("data/a.safetensors"), RegressionRows(0, 2).tensors));
  WriteTestFile("data/c.safetensors", "not tensors");
  WriteTestFile("data/notes.txt", "ignored");
  WriteTestFile("data/._a.safetensors", "ignored");
  EXPECT_ERROR(Dataset::Open(TestPath("data"), plan.program(), {.batch_size = 2}), "leave out");

  const auto dataset = *Dataset::Open(TestPath("data"), plan.program(), {});
  Prefetcher batches(*dataset, 0, 4);
  EXPECT_THAT(Labels(batches.Next()), ElementsAre(0, 1));
  EXPECT_THAT(Labels(batches.Next()), ElementsAre(5));
  EXPECT_ERROR(batches.Next(), "c.safetensors: it is neither");
  EXPECT_THAT(Labels(batches.Next()), ElementsAre(0, 1));
}

// Collects [[1, 2]] and [[3], [4]] as the values of an output with this batch axis.
TensorFile CollectRagged(int batch_axis) {
  TestProgram test = Regression(false);
  plan::OutputT& output = *test.program.outputs[1];
  output.shape.push_back(std::make_unique<plan::ExtentT>(*output.shape[0]));
  output.batch_axis = batch_axis;
  output.local_extent = -1;
  const Plan plan = Load(test);
  auto collector = OutputCollector::Create(plan.program(), TestPath("outputs"));
  EXPECT_TRUE(collector->Add(1, Floats({1, 2}, {1, 2}).view()).ok());
  EXPECT_TRUE(collector->Add(1, Floats({2, 1}, {3, 4}).view()).ok());
  EXPECT_TRUE(collector->Finish().ok());
  return TensorFile::Open(TestPath("outputs")).value();
}

TEST(OutputCollector, PadsRaggedOutputsAndRecordsTheirShapes) {
  const auto expect = [](int batch_axis, const std::vector<int64_t>& shape,
                         const std::vector<float>& values) {
    const TensorFile file = CollectRagged(batch_axis);
    EXPECT_EQ(file.tensors().at("prediction").shape, shape);
    EXPECT_EQ(ValuesOf<float>(file.tensors().at("prediction").bytes), values);
    EXPECT_THAT(ValuesOf<int64_t>(file.tensors().at("prediction.shapes").bytes),
                ElementsAre(1, 2, 2, 1));
  };
  expect(0, {3, 2}, {1, 2, 3, 0, 4, 0});
  expect(1, {2, 3}, {1, 2, 3, 0, 0, 4});
  expect(-1, {2, 2, 2}, {1, 2, 0, 0, 3, 0, 4, 0});
}

}  // namespace
}  // namespace lockstep::runtime
