// What the GPU says of itself, and its streams and events. All work is finished as soon as it is issued.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <string>

#include "state.h"

static thread_local int current_device = 0;

static int shared_memory_bytes() {
  int capability = state().capability;
  return (capability >= 90 ? 227 : capability > 80 ? 99 : capability == 80 ? 163 : 64) << 10;
}

static int threads_per_multiprocessor() {
  int capability = state().capability;
  return capability == 80 || capability >= 90 ? 2048 : capability > 80 ? 1536 : 1024;
}

template <typename Value>
static cudaError_t answer(Value* target, long value) {
  *target = static_cast<Value>(value);
  return cudaSuccess;
}

// A driver runs any runtime of its own major version.
EXPORT cudaError_t cudaGetDeviceCount(int* devices) {
  if (state().driver / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  return answer(devices, state().gpus);
}

EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORT cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, state().driver); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  // Not a real GPU's name, so that nothing cached under it is ever taken for a real result.
  snprintf(card->name, sizeof card->name, "Null %s", getenv("NULLGPU_CARD"));
  card->major = state().capability / 10;
  card->minor = state().capability % 10;
  card->totalGlobalMem = state().total_bytes;
  card->multiProcessorCount = state().multiprocessors;
  card->warpSize = 32;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = threads_per_multiprocessor();
  card->maxBlocksPerMultiProcessor = 32;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->maxGridSize[0] = INT32_MAX;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = shared_memory_bytes();
  card->sharedMemPerMultiprocessor = shared_memory_bytes() + 1024;
  card->l2CacheSize = 50 << 20;
  card->unifiedAddressing = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: return answer(value, state().multiprocessors);
    case cudaDevAttrComputeCapabilityMajor: return answer(value, state().capability / 10);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, state().capability % 10);
    case cudaDevAttrMaxGridDimX: return answer(value, INT32_MAX);
    case cudaDevAttrWarpSize: return answer(value, 32);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, 48 << 10);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, shared_memory_bytes());
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return answer(value, shared_memory_bytes() + 1024);
    case cudaDevAttrMaxRegistersPerBlock: return answer(value, 65536);
    case cudaDevAttrMaxThreadsPerBlock: return answer(value, 1024);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(value, threads_per_multiprocessor());
    default: return answer(value, 0);
  }
}

EXPORT cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->maxDynamicSharedSizeBytes = shared_memory_bytes();
  // torch has no code for sm_89, which runs that of sm_86.
  attributes->binaryVersion = attributes->ptxVersion = state().capability == 89 ? 86 : state().capability;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                          unsigned) {
  return answer(blocks, 2);
}

EXPORT const char* cudaGetErrorName(cudaError_t) { return "cudaErrorNullGpu"; }

EXPORT const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorStreamCaptureUnsupported) return "operation not permitted when stream is capturing";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "error on the null GPU";
}

// Streams and events.

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaError_t(make_handle(stream)); }
EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) { return cudaStreamCreate(out); }
EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaError_t(make_handle(event)); }
EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
EXPORT cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return answer(ms, 1); }

EXPORT cudaError_t cudaDeviceSynchronize() {
  if (state().capture) return cudaErrorStreamCaptureUnsupported;
  count("host_syncs");
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }

// The driver.

static int succeed() { return 0; }

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                    cudaDriverEntryPointQueryResult* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* own = dlsym(self, name);
  *function = own ? own : reinterpret_cast<void*>(succeed);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

EXPORT int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
EXPORT int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
EXPORT int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
EXPORT int cuCtxGetCurrent(uintptr_t* context) { return answer(context, 16); }

EXPORT int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

EXPORT int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

EXPORT int cuGetErrorString(cudaError_t error, const char** text) {
  *text = cudaGetErrorString(error);
  return 0;
}

// For counters.py.

EXPORT long nullgpu_issued() { return issued; }
EXPORT long nullgpu_pinned_peak() { return state().pinned_peak; }

// A line of name and count for each counter. Starts them again from zero.
EXPORT const char* nullgpu_take_counts() {
  Lock lock;
  static std::string text;
  text.clear();
  for (auto [name, amount] : state().counts) text += std::string(name) + " " + std::to_string(amount) + "\n";
  state().counts.clear();
  return text.c_str();
}
