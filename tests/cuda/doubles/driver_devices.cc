// The driver's entry points for devices and contexts.

#include <cstdio>

#include "tests/cuda/doubles/queues.h"

using namespace lockstep::doubles;  // NOLINT(google-build-using-namespace): entry points are
                                    // global.

namespace {

Gpu& GpuOf(CUdevice device) {
  std::vector<Gpu>& gpus = TheMachine().gpus;
  Require(device >= 0 && device < std::ssize(gpus), CUDA_ERROR_INVALID_DEVICE, "there is no GPU ",
          device);
  return gpus[device];
}

struct Wording {
  const char* name;
  const char* text;
};

Wording WordingOf(CUresult result) {
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return {"CUDA_ERROR_OUT_OF_MEMORY", "the simulated GPU is full"};
    case CUDA_ERROR_NO_DEVICE:
      return {"CUDA_ERROR_NO_DEVICE", "no GPU is simulated"};
    case CUDA_ERROR_ILLEGAL_ADDRESS:
      return {"CUDA_ERROR_ILLEGAL_ADDRESS", "work on the simulated GPU went wrong"};
    case CUDA_ERROR_INVALID_PTX:
      return {"CUDA_ERROR_INVALID_PTX", "the PTX cannot be simulated"};
    default:
      return {"CUDA_ERROR", "the doubles refused the call"};
  }
}

}  // namespace

CUresult cuInit(unsigned flags) {
  return Enter(
      __func__, [](CUresult code) { return code; },
      [&] {
        Require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        if (TheMachine().gpus.empty()) Answer(CUDA_ERROR_NO_DEVICE);
        TheMachine().initialized = true;
      });
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = WordingOf(error).name;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = WordingOf(error).text;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return EnterDriver(__func__, [&] { *count = TheMachine().settings.gpus; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return EnterDriver(__func__, [&] { *device = GpuOf(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return EnterDriver(
      __func__, [&] { std::snprintf(name, length, "simulated GPU %d", GpuOf(device).ordinal); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return EnterDriver(__func__, [&] {
    GpuOf(device);
    const Settings& settings = TheMachine().settings;
    const std::map<CUdevice_attribute, int> known = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, settings.capability / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, settings.capability % 10},
        {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, settings.mapping}};
    Require(known.contains(attribute), CUDA_ERROR_NOT_SUPPORTED, "the doubles lack attribute ",
            attribute);
    *value = known.at(attribute);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return EnterDriver(__func__, [&] {
    GpuOf(device);
    *bytes = TheMachine().settings.memory;
  });
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  return EnterDriver(__func__, [&] {
    *possible = &GpuOf(device) != &GpuOf(peer) && TheMachine().settings.peers != 0 ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return EnterDriver(__func__, [&] {
    ++GpuOf(device).retains;
    *context = reinterpret_cast<CUcontext>(&GpuOf(device));
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return EnterDriver(__func__, [&] {
    Gpu& gpu = GpuOf(device);
    Require(gpu.retains > 0, CUDA_ERROR_INVALID_CONTEXT, "the context was not retained");
    if (--gpu.retains > 0) return;
    AwaitAll(gpu);
    gpu.error = CUDA_SUCCESS;
    gpu.peers.clear();
    for (Gpu& other : TheMachine().gpus) other.peers.erase(gpu.ordinal);
    const std::string leaks = TheMachine().Leaks(&gpu);
    Require(leaks.empty(), CUDA_ERROR_INVALID_CONTEXT, "the last release destroys ", leaks);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return EnterDriver(__func__, [&] { *context = reinterpret_cast<CUcontext>(ThreadContext()); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return EnterDriver(__func__,
                     [&] { ThreadContext() = context == nullptr ? nullptr : &ContextOf(context); });
}

CUresult cuCtxEnablePeerAccess(CUcontext context, unsigned flags) {
  return EnterDriver(__func__, [&] {
    Gpu& gpu = HealthyContext();
    const Gpu& peer = RetainedContextOf(context);
    Require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    Require(&peer != &gpu, CUDA_ERROR_INVALID_CONTEXT, "a context is not its own peer");
    if (TheMachine().settings.peers == 0) Answer(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    if (!gpu.peers.insert(peer.ordinal).second) Answer(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}
