// libnvidia-ml.so.1, by which torch and DeepSpeed count the GPUs.
#include "state.h"

constexpr int kNotSupported = 3;

EXPORT int nvmlInit() { return 0; }
EXPORT int nvmlInit_v2() { return 0; }
EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return make_handle(device); }
EXPORT int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* processes) { return *processes = 0; }
EXPORT int nvmlDeviceGetGpuFabricInfoV() { return 0; }
EXPORT int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
EXPORT int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

EXPORT int nvmlDeviceGetCount_v2(int* devices) {
  *devices = state().gpus;
  return 0;
}

EXPORT int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = state().driver;
  return 0;
}
