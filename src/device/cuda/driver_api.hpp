#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

/// The part of the CUDA driver's ABI that the pool uses, so that building needs no toolkit.
/// tests/cpp/driver_abi_test.cpp compares it with cuda.h where that is installed.
namespace millpond::cu {

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kDeinitialized = 4,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kPeerAccessUnsupported = 217,
  kInvalidHandle = 400,
  kNotReady = 600,
  kAlreadyRegistered = 712,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureIsolation = 905,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
  kUnknown = 999,
};

enum Attribute : int {
  kIntegrated = 18,
  kHostPointerForRegistered = 91,
  kUsesHostPageTables = 100,
  kVirtualMemory = 102,
  kDescriptorExport = 103,
  kRdmaWithVirtualMemory = 110,
  kHostNumaId = 134
};
enum CaptureStatus : int { kNotCapturing = 0, kCapturing = 1, kCaptureRuined = 2 };
enum CaptureMode : int { kGlobalMode = 0, kRelaxedMode = 2 };

constexpr int kContextEventsSince = 12050;
constexpr int kOldestDriver = 12000;
constexpr int kLookUpsSince = 11030;
constexpr std::uint64_t kLegacyVariant = 1;
constexpr std::uint64_t kPerThreadVariant = 2;
constexpr std::uintptr_t kLegacyStream = 1;
constexpr std::uintptr_t kPerThreadStream = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kNoDestructorSync = 1;
constexpr unsigned kMoveUserObject = 1;
constexpr unsigned kPortable = 1;
constexpr unsigned kPortableAndMapped = 3;
constexpr unsigned kLazyPeerAccess = 1;
constexpr unsigned kEventInterprocess = 4;
constexpr unsigned kAtLeast = 0;
constexpr int kPinnedAllocation = 1;
constexpr int kDescriptorHandle = 1;
constexpr int kDeviceLocation = 1;
constexpr int kHostNumaLocation = 3;
constexpr int kReadWrite = 3;
constexpr int kPoolReserved = 5;
constexpr int kPoolUsed = 7;
constexpr int kPointerContext = 1;
constexpr int kPointerMemoryType = 2;
constexpr int kPointerSyncMemops = 6;
constexpr int kPointerBufferId = 7;
constexpr int kPointerDeviceOrdinal = 9;
constexpr int kPointerIsLegacyIpcCapable = 10;
constexpr int kPointerRangeStart = 11;
constexpr int kPointerRangeSize = 12;
constexpr int kPointerHandleTypes = 14;
constexpr unsigned kDeviceMemory = 2;
constexpr std::uintptr_t kLaunchBuffer = 1;
constexpr std::uintptr_t kLaunchBufferSize = 2;
constexpr unsigned kContextSyncMemops = 0x80;

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Graph = struct OpaqueGraph*;
using GreenContext = struct OpaqueGreenContext*;
using MemoryPool = struct OpaqueMemoryPool*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using UserObject = struct OpaqueUserObject*;
using Node = std::uintptr_t;
using EdgeData = std::array<std::uint8_t, 8>;
using Pointer = std::uint64_t;
using Allocation = std::uint64_t;
using Callback = void (*)(void*);

struct IpcHandle {
  std::array<char, 64> bytes;
};

struct Location {
  int type = kDeviceLocation;
  int id = 0;
};

struct AllocationProperties {
  int type = kPinnedAllocation;
  int handle_types = 0;
  Location location;
  void* win32_metadata = nullptr;
  unsigned char compression = 0;
  unsigned char rdma_capable = 0;
  std::uint16_t usage = 0;
  std::uint32_t reserved = 0;
};

struct Access {
  Location location;
  int flags = kReadWrite;
};

// X(exported symbol, parameters)
#define MILLPOND_DRIVER_FUNCTIONS(X)                                                         \
  X(cuInit, unsigned)                                                                        \
  X(cuDriverGetVersion, int*)                                                                \
  X(cuGetErrorString, Result, const char**)                                                  \
  X(cuDeviceGetCount, int*)                                                                  \
  X(cuDeviceGet, int*, int)                                                                  \
  X(cuDeviceGetName, char*, int, int)                                                        \
  X(cuDeviceGetUuid_v2, void*, int)                                                          \
  X(cuDeviceGetAttribute, int*, Attribute, int)                                              \
  X(cuDeviceCanAccessPeer, int*, int, int)                                                   \
  X(cuDeviceTotalMem_v2, std::size_t*, int)                                                  \
  X(cuDevicePrimaryCtxRetain, Context*, int)                                                 \
  X(cuDevicePrimaryCtxGetState, int, unsigned*, int*)                                        \
  X(cuCtxGetCurrent, Context*)                                                               \
  X(cuCtxSetCurrent, Context)                                                                \
  X(cuCtxGetDevice, int*)                                                                    \
  X(cuCtxPushCurrent_v2, Context)                                                            \
  X(cuCtxPopCurrent_v2, Context*)                                                            \
  X(cuCtxSynchronize, void)                                                                  \
  X(cuThreadExchangeStreamCaptureMode, CaptureMode*)                                         \
  X(cuMemGetInfo_v2, std::size_t*, std::size_t*)                                             \
  X(cuMemAlloc_v2, Pointer*, std::size_t)                                                    \
  X(cuMemFree_v2, Pointer)                                                                   \
  X(cuMemGetAllocationGranularity, std::size_t*, const AllocationProperties*, int)           \
  X(cuMemAddressReserve, Pointer*, std::size_t, std::size_t, Pointer, std::uint64_t)         \
  X(cuMemAddressFree, Pointer, std::size_t)                                                  \
  X(cuMemCreate, Allocation*, std::size_t, const AllocationProperties*, std::uint64_t)       \
  X(cuMemRelease, Allocation)                                                                \
  X(cuMemMap, Pointer, std::size_t, std::size_t, Allocation, std::uint64_t)                  \
  X(cuMemUnmap, Pointer, std::size_t)                                                        \
  X(cuMemSetAccess, Pointer, std::size_t, const Access*, std::size_t)                        \
  X(cuMemcpyAsync, Pointer, Pointer, std::size_t, Stream)                                    \
  X(cuMemcpyDtoHAsync_v2, void*, Pointer, std::size_t, Stream)                               \
  X(cuMemsetD8Async, Pointer, unsigned char, std::size_t, Stream)                            \
  X(cuPointerGetAttribute, void*, int, Pointer)                                              \
  X(cuModuleLoadData, Module*, const void*)                                                  \
  X(cuModuleGetFunction, Function*, Module, const char*)                                     \
  X(cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,    \
    unsigned, Stream, void**, void**)                                                        \
  X(cuStreamCreate, Stream*, unsigned)                                                       \
  X(cuStreamDestroy_v2, Stream)                                                              \
  X(cuStreamQuery, Stream)                                                                   \
  X(cuStreamSynchronize, Stream)                                                             \
  X(cuStreamGetId, Stream, std::uint64_t*)                                                   \
  X(cuStreamWaitEvent, Stream, Event, unsigned)                                              \
  X(cuStreamIsCapturing, Stream, CaptureStatus*)                                             \
  X(cuStreamGetCaptureInfo_v2, Stream, CaptureStatus*, std::uint64_t*, Graph*, const void**, \
    std::size_t*)                                                                            \
  X(cuLaunchHostFunc, Stream, Callback, void*)                                               \
  X(cuUserObjectCreate, UserObject*, void*, Callback, unsigned, unsigned)                    \
  X(cuGraphRetainUserObject, Graph, UserObject, unsigned, unsigned)                          \
  X(cuEventCreate, Event*, unsigned)                                                         \
  X(cuEventDestroy_v2, Event)                                                                \
  X(cuEventRecord, Event, Stream)                                                            \
  X(cuEventQuery, Event)                                                                     \
  X(cuEventSynchronize, Event)

#define MILLPOND_SHARING_DRIVER_FUNCTIONS(X)                             \
  X(cuMemExportToShareableHandle, void*, Allocation, int, std::uint64_t) \
  X(cuMemImportFromShareableHandle, Allocation*, void*, int)             \
  X(cuIpcGetMemHandle, IpcHandle*, Pointer)                              \
  X(cuIpcOpenMemHandle_v2, Pointer*, IpcHandle, unsigned)                \
  X(cuIpcGetEventHandle, IpcHandle*, Event)                              \
  X(cuIpcCloseMemHandle, Pointer)                                        \
  X(cuMemHostRegister_v2, void*, std::size_t, unsigned)                  \
  X(cuMemHostUnregister, void*)                                          \
  X(cuMemHostGetDevicePointer_v2, Pointer*, void*, unsigned)             \
  X(cuStreamWriteValue64_v2, Stream, Pointer, std::uint64_t, unsigned)   \
  X(cuStreamWaitValue64_v2, Stream, Pointer, std::uint64_t, unsigned)

// The first two are missing from drivers before 12.5, the next four from those before 12.3,
// and the two after them from those before 12.4.
#define MILLPOND_OPTIONAL_DRIVER_FUNCTIONS(X)                                                \
  X(cuCtxRecordEvent, Context, Event)                                                        \
  X(cuCtxWaitEvent, Context, Event)                                                          \
  X(cuStreamGetCaptureInfo_v3, Stream, CaptureStatus*, std::uint64_t*, Graph*, const Node**, \
    const EdgeData**, std::size_t*)                                                          \
  X(cuGraphNodeGetDependencies_v2, Node, Node*, EdgeData*, std::size_t*)                     \
  X(cuFuncGetName, const char**, Function)                                                   \
  X(cuKernelGetName, const char**, Function)                                                 \
  X(cuFuncGetParamInfo, Function, std::size_t, std::size_t*, std::size_t*)                   \
  X(cuKernelGetParamInfo, Function, std::size_t, std::size_t*, std::size_t*)                 \
  X(cuCtxGetFlags, unsigned*)                                                                \
  X(cuCtxSetFlags, unsigned)                                                                 \
  X(cuDeviceGetDefaultMemPool, MemoryPool*, int)                                             \
  X(cuDeviceGetMemPool, MemoryPool*, int)                                                    \
  X(cuMemPoolGetAttribute, MemoryPool, int, void*)                                           \
  X(cuMemPoolTrimTo, MemoryPool, std::size_t) MILLPOND_SHARING_DRIVER_FUNCTIONS(X)

}  // namespace millpond::cu
