// Checkpoints and weights that a mesh writes, in processes that hold any number of its ranks.

#include "runtime/checkpoint/states.h"
#include "runtime/checkpoint/weight_shards.h"
#include "runtime/io/weight_files.h"
#include "runtime/session/choose_mesh.h"
#include "runtime/session/weights.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/jobs.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

struct Layout {
  bool on_mesh;
  std::string_view mesh;
  std::vector<int> devices;  // by process
};

class MeshCheckpoint : public testing::Test {
 protected:
  void OnLayout(const Layout& layout, const std::function<void(Session&, Job&)>& body) const {
    const Plan& plan = layout.on_mesh ? divided_ : plain_;
    OnProcesses(static_cast<int>(layout.devices.size()), [&](Job& job) {
      const auto assignment = DeviceAssignment::Join(
          job, CpuList(layout.devices[job.process()]), "", plan::Backend::Cpu,
          ChooseMesh(plan.program(), layout.mesh).value());
      body(*Session::Create(plan, {.assignment = assignment.value(), .job = &job}).value(), job);
    });
  }

  // Unlike the state's first value.
  static std::vector<float> Trained(const plan::State& state) {
    return CountingFrom(1000.0F * state.buffer(), BytesOf(state) / sizeof(float));
  }

  static void Train(Session& session) {
    for (const plan::State* state : *session.program().states()) {
      const std::vector<float> values = Trained(*state);
      ASSERT_OK(session.WriteState(*state, 0, std::as_bytes(std::span(values))));
    }
  }

  void ExpectTrainedWeights(const fs::path& path) const {
    const auto files =
        WeightFiles::Open({{path.string()}}, [](const std::string&) { return true; });
    ASSERT_OK(files);
    ASSERT_THAT(NamesOf(files->tensors()), ElementsAre("columns", "rows", "tied", "whole"));
    for (const auto& [name, tensor] : files->tensors())
      EXPECT_EQ(ValuesOf<float>(tensor.bytes), Trained(*FindState(plain_.program(), name))) << name;
  }

  const Plan divided_ = DividedStates(true).WriteAndLoad(TestPath("divided.plan")).value();
  const Plan plain_ = DividedStates(false).WriteAndLoad(TestPath("plain.plan")).value();
  const std::vector<Layout> layouts_ = {{false, "", {2}},
                                        {true, "", {4}},
                                        {true, "", {3, 5}},
                                        {true, "tensor=4", {1, 7}},
                                        {true, "tensor=1,context=2", {5, 1, 6}}};
};

TEST_F(MeshCheckpoint, ResumesOnAnyOtherMesh) {
  for (int number = 0; const Layout& writer : layouts_) {
    const fs::path folder = TestPath(std::to_string(number++));
    fs::create_directory(folder);
    OnLayout(writer, [&](Session& session, Job&) {
      Train(session);
      ASSERT_OK(WriteOwnParts(session, folder, {.data = {.sources = {{}}}}));
    });
    for (const Layout& reader : layouts_) {
      OnLayout(reader, [&](Session& session, Job& job) {
        ASSERT_OK(Restore(session, OpenVerified(job, folder).value()));
        for (const plan::State* state : *session.program().states())
          EXPECT_EQ(ValuesOf<float>(GatherState(session, job, *state)->bytes), Trained(*state));
      });
    }
    ASSERT_OK(ExportWeights(plain_.program(), Checkpoint::Open(folder).value(), TestPath("model")));
    ExpectTrainedWeights(TestPath("model"));
    EXPECT_EQ(ReadFile(folder / PartName(0))[8], writer.on_mesh ? 2 : 1) << "the format's version";
  }
}

TEST_F(MeshCheckpoint, SavesWeightsAsOneFileOrAsShards) {
  const fs::path folder = TestPath("shards");
  for (const Layout& layout : layouts_) {
    OnLayout(layout, [&](Session& session, Job& job) {
      Train(session);
      ASSERT_OK(SaveWeights(session, job, TestPath("model")));
      ASSERT_OK(SaveWeightShards(session, job, folder, 40, [] { return absl::OkStatus(); }));
    });
    ExpectTrainedWeights(TestPath("model"));
    ExpectTrainedWeights(folder);
    EXPECT_TRUE(fs::exists(folder / "model-00003-of-00003.safetensors"));
  }

  WriteTestFile("shards/config.json", "{}");
  OnLayout(layouts_[2], [&](Session& session, Job& job) {
    EXPECT_ERROR(SaveWeightShards(session, job, folder, 40, [] { return absl::OkStatus(); }),
                 "holds something else, which would be lost");
  });
  ExpectTrainedWeights(folder);
}

}  // namespace
}  // namespace lockstep::runtime
