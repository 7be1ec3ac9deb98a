// As much of the runtime as PyTorch's own allocator needs to open another process's pages.
#include <dlfcn.h>

#include <array>

#pragma GCC visibility push(default)
extern "C" {

int cuEventCreate(void** event, unsigned flags);
int cuEventDestroy_v2(void* event);
int cuStreamSynchronize(void* stream);
int cudaDeviceSynchronize();

static int unsupported() { return 801; }

/// PyTorch insists on finding functions that it never calls here.
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                     unsigned long long /*flags*/, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(unsupported);
  if (status != nullptr) *status = 0;
  return 0;
}

int cudaIpcOpenEventHandle(void** event, std::array<char, 64> /*handle*/) {
  return cudaDeviceSynchronize() | cuEventCreate(event, 0);
}
int cudaStreamWaitEvent(void* /*stream*/, void* /*event*/, unsigned /*flags*/) { return 0; }
int cudaEventDestroy(void* event) { return cuEventDestroy_v2(event); }
int cudaStreamSynchronize(void* stream) { return cuStreamSynchronize(stream); }

}  // extern "C"
#pragma GCC visibility pop
