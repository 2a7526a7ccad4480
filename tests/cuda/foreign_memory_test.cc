// The runtime on GPU memory that it did not allocate. The test calls the doubles' driver as PyTorch
// would, in each GPU's primary context.

#include <cuda.h>

#include <array>
#include <bit>
#include <thread>

#include "runtime/backends/cuda/backend.h"
#include "runtime/executor/batch.h"
#include "runtime/session/device_assignment.h"
#include "runtime/session/job_batches.h"
#include "runtime/session/session.h"
#include "runtime/testing/helpers.h"
#include "runtime/testing/jobs.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

using testing::ElementsAre;

void Must(CUresult result) { ASSERT_EQ(result, CUDA_SUCCESS); }

CUcontext CurrentContext() {
  CUcontext context = nullptr;
  Must(cuCtxGetCurrent(&context));
  return context;
}

// A copy of a tensor on a GPU. Making it leaves that GPU's context current.
class ForeignTensor {
 public:
  ForeignTensor(int gpu, const Tensor& tensor) : gpu_(gpu), view_(tensor.view()) {
    Must(cuInit(0));
    Must(cuDevicePrimaryCtxRetain(&context_, gpu));
    Must(cuCtxSetCurrent(context_));
    Must(cuMemAlloc(&address_, tensor.bytes.size()));
    view_.bytes = {data(), tensor.bytes.size()};
    view_.gpu = gpu;
    EXPECT_EQ(ErrorOf(OpenCudaDevice(gpu).value()->Upload(
                  {tensor.bytes.data(), std::ssize(tensor.bytes)}, data())),
              "no error");
  }
  ForeignTensor(const ForeignTensor&) = delete;
  ForeignTensor& operator=(const ForeignTensor&) = delete;
  ~ForeignTensor() {
    cuCtxSetCurrent(context_);
    cuMemFree(address_);
    cuCtxSetCurrent(nullptr);
    cuDevicePrimaryCtxRelease(gpu_);
  }

  [[nodiscard]] std::byte* data() const { return std::bit_cast<std::byte*>(address_); }
  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  int gpu_;
  TensorView view_;
  CUcontext context_ = nullptr;
  CUdeviceptr address_ = 0;
};

// Regression's inputs, except that y has no batch axis.
Plan WithSharedInput() {
  TestProgram test = Regression(false);
  test.program.inputs[1]->batch_axis = -1;
  return test.WriteAndLoad(TestPath("shared.plan")).value();
}

TEST(ForeignMemory, StopsAHostThatTouchesIt) {
  const ForeignTensor tensor(0, Floats({1}, {1}));
  EXPECT_DEATH(*static_cast<volatile std::byte*>(tensor.data()) = std::byte{0},
               "the host touched device memory");
}

TEST(ForeignMemory, ServesProductsAndCollectives) {
  const auto layout = DeviceAssignment::Parse("cuda:0,cuda:1", "", plan::Backend::Cuda).value();
  const std::array devices = {layout.OpenDevice(0).value(), layout.OpenDevice(1).value()};
  const auto group =
      layout.Connect(std::array{devices[0].get(), devices[1].get()}, nullptr, Seconds(20)).value();
  const auto work = [&](int rank) {
    Device& device = *devices[rank];
    const auto product =
        device.Prepare(MatMulShape{plan::DType::F32, {}, 1, 1, 2, {2, 1}, {1, 1}}).value();
    const ForeignTensor row(rank, Floats({2}, {3, rank == 0 ? 4.0F : 5.0F}));
    const ForeignTensor out(rank, Floats({1}, {0}));
    const int64_t words = product->workspace_bytes() / 4 + 1;
    const ForeignTensor workspace(rank, Floats({words}, std::vector<float>(words)));
    ASSERT_OK(product->Run(std::array{row.data(), row.data(), out.data()}, workspace.data()));
    Communicator& link = group->communicator(rank);
    ASSERT_OK(link.AllReduce(
        plan::MeshAxis::Data,
        std::array{ReducedBuffer{out.data(), 4, plan::DType::F32, plan::Reduction::Sum}}));
    ASSERT_OK(link.Await(0));
    std::array<std::byte, 4> sum{};
    ASSERT_OK(device.Download(out.data(), sum));
    EXPECT_THAT(ValuesOf<float>(sum), ElementsAre(25 + 34));
  };
  const std::jthread other(work, 1);
  work(0);
}

TEST(ForeignMemory, TheCallersContextStaysCurrent) {
  const ForeignTensor tensor(2, Floats({1}, {7}));
  CUcontext callers = CurrentContext();
  {
    const std::unique_ptr<Device> device = OpenCudaDevice(1).value();
    BinAllocator allocator(device->regions());
    std::byte* to = allocator.Allocate(4).value().data;
    std::array<std::byte, 4> value{};
    ASSERT_OK(device->Upload({.first = tensor.data(), .bytes = 4, .gpu = 2}, to));
    ASSERT_OK(device->Download(to, value));
    EXPECT_THAT(ValuesOf<float>(value), ElementsAre(7));
    EXPECT_EQ(CurrentContext(), callers);
  }
  EXPECT_EQ(CurrentContext(), callers);
}

TEST(GpuBatch, ComesToTheHostOnlyToBeConverted) {
  const Plan plan = Regression(false).WriteAndLoad(TestPath("model.plan")).value();
  const ForeignTensor x(1, MakeTensor<double>(plan::DType::F64, {1, 3}, {1, 2, 3}));
  const ForeignTensor y(1, Longs({1}, {4}));
  TensorSet batch;
  batch.tensors = {{"x", x.view()}, {"y", y.view()}};
  ASSERT_OK(ConvertInputs(plan.program(), batch));
  ASSERT_EQ(batch.tensors.at("x").gpu, std::nullopt);
  EXPECT_THAT(ValuesOf<float>(batch.tensors.at("x").bytes), ElementsAre(1, 2, 3));
  EXPECT_EQ(batch.tensors.at("y").gpu, 1);

  const ForeignTensor fraction(1, Floats({1}, {0.5}));
  batch.tensors["y"] = fraction.view();
  EXPECT_ERROR(ConvertInputs(plan.program(), batch), "0.5 would not survive");
  batch.tensors["y"].gpu = 9;
  EXPECT_ERROR(ConvertInputs(plan.program(), batch), "cuda:9: this machine has 4 GPUs");
}

TEST(GpuBatch, IsRefusedByCpus) {
  const Plan plan = Regression(true).WriteAndLoad(TestPath("model.plan")).value();
  const auto session =
      Session::Create(plan, {.assignment = DeviceAssignment::Parse("cpu:0,cpu:1", "").value()})
          .value();
  const TensorSet rows = RegressionRows(0, 2);
  const ForeignTensor y(3, Longs({2}, {0, 1}));
  EXPECT_ERROR(session->Step({{"x", rows.tensors.at("x")}, {"y", y.view()}}),
               "input 'y': it is on cuda:3, but the plan runs on CPUs");
  ASSERT_OK(session->Step(rows.tensors));
}

TEST(GpuBatch, IsComparedByItsValuesInAJob) {
  const Plan plan = WithSharedInput();
  const Tensor x = Floats({1, 3}, {1, 2, 3});
  const Tensor y = Longs({2}, {7, 8});
  const ForeignTensor same(0, y);
  const ForeignTensor other(0, Longs({2}, {7, 9}));
  OnProcesses(2, [&](Job& job) {
    TensorMap batch = {{"x", x.view()}, {"y", job.process() == 0 ? same.view() : y.view()}};
    ASSERT_OK(RequireSameBatch(job, plan.program(), batch));
    if (job.process() == 0) batch["y"] = other.view();
    EXPECT_ERROR(RequireSameBatch(job, plan.program(), batch), "'y' has values with checksum");
  });
}

TEST(GpuBatch, FillsInForAProcessThatHasRunOut) {
  const Plan plan = WithSharedInput();
  const ForeignTensor x(0, Floats({1, 3}, {1, 2, 3}));
  const ForeignTensor y(0, Longs({2}, {7, 8}));
  OnProcesses(2, [&](Job& job) {
    const TensorMap own = {{"x", x.view()}, {"y", y.view()}};
    const auto batch = JoinBatches(job, plan.program(), job.process() == 0 ? &own : nullptr);
    ASSERT_OK(batch);
    if (job.process() == 0) {
      EXPECT_EQ(batch->contents.tensors.at("x").gpu, 0);
    } else {
      EXPECT_THAT(ValuesOf<int64_t>(batch->contents.tensors.at("y").bytes), ElementsAre(7, 8));
    }
  });
}

}  // namespace
}  // namespace lockstep::runtime
