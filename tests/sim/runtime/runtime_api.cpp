// As much of the CUDA runtime as PyTorch needs to make empty tensors and streams, over the
// simulated driver. It is preloaded. No kernel can run.
#include <cstddef>
#include <cstdint>
#include <cstring>

#pragma GCC visibility push(default)
extern "C" {

int cuCtxGetCurrent(void** context);
int cuCtxPopCurrent_v2(void** context);
int cuCtxPushCurrent_v2(void* context);
int cuCtxSynchronize();
int cuDeviceGetCount(int* count);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuDeviceTotalMem_v2(std::size_t* bytes, int device);
int cuInit(unsigned flags);
int cuMemAlloc_v2(void** pointer, std::size_t size);
int cuMemFree_v2(void* pointer);
int cuMemGetInfo_v2(std::size_t* free, std::size_t* total);
int cuStreamCreate(void** stream, unsigned flags);
int cuStreamIsCapturing(void* stream, int* status);

static thread_local int current_device = 0;

static int start() {
  static const int error = cuInit(0);
  return error;
}

int cudaSetDevice(int device) {
  if (const int error = start()) return error;
  void* context = nullptr;
  cuCtxPopCurrent_v2(&context);
  if (const int error = cuDevicePrimaryCtxRetain(&context, device)) return error;
  current_device = device;
  return cuCtxPushCurrent_v2(context);
}

static int enter() {
  void* context = nullptr;
  cuCtxGetCurrent(&context);
  return context != nullptr ? 0 : cudaSetDevice(current_device);
}

static int answer(int* result, int value) {
  *result = value;
  return 0;
}

int cudaGetDevice(int* device) { return answer(device, current_device); }
int cudaGetDeviceCount(int* count) { return start() != 0 ? start() : cuDeviceGetCount(count); }
int cudaDriverGetVersion(int* version) { return answer(version, 13000); }
int cudaGetLastError() { return 0; }
int cudaThreadExchangeStreamCaptureMode(int* /*mode*/) { return 0; }
int cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) { return answer(can, 1); }
int cudaDeviceSynchronize() { return enter() | cuCtxSynchronize(); }

/// The offsets are those of cudaDeviceProp in CUDA 12 and 13.
int cudaGetDeviceProperties(char* properties, int device) {
  std::memset(properties, 0, 368);
  properties[360] = 9;  // The major compute capability.
  return cuDeviceTotalMem_v2(reinterpret_cast<std::size_t*>(properties + 288), device);
}
int cudaGetDeviceProperties_v2(char* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

int cudaMalloc(void** pointer, std::size_t size) { return enter() | cuMemAlloc_v2(pointer, size); }
int cudaFree(void* pointer) { return pointer == nullptr ? 0 : enter() | cuMemFree_v2(pointer); }
/// Every pointer is taken for the current GPU's. `attributes` begins with its type and its GPU.
int cudaPointerGetAttributes(int* attributes, const void* /*pointer*/) {
  return answer(attributes, 2) | answer(attributes + 1, current_device);
}
int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return enter() | cuMemGetInfo_v2(free, total);
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return answer(least, 0) | answer(greatest, -1);
}
int cudaStreamCreateWithPriority(void** stream, unsigned flags, int /*priority*/) {
  return enter() | cuStreamCreate(stream, flags);
}
int cudaStreamIsCapturing(void* stream, int* status) {
  return stream == nullptr ? answer(status, 0) : cuStreamIsCapturing(stream, status);
}
int cudaStreamGetCaptureInfo(void* stream, int* status) {
  return cudaStreamIsCapturing(stream, status);
}

}  // extern "C"
#pragma GCC visibility pop
