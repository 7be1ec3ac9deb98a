#include <gtest/gtest.h>

#include "device/cuda/driver_api.hpp"

#if __has_include(<cuda.h>)
#include <cuda.h>

namespace millpond::cu {
namespace {

#define EXPECT_SAME(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(DriverAbi, ConstantsAreThoseOfCudaH) {
  EXPECT_SAME(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_SAME(kDeinitialized, CUDA_ERROR_DEINITIALIZED);
  EXPECT_SAME(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED);
  EXPECT_SAME(kPeerAccessUnsupported, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  EXPECT_SAME(kLegacyVariant, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
  EXPECT_SAME(kPerThreadVariant, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
  EXPECT_EQ(reinterpret_cast<CUstream>(kLegacyStream), CU_STREAM_LEGACY);
  EXPECT_EQ(reinterpret_cast<CUstream>(kPerThreadStream), CU_STREAM_PER_THREAD);
  EXPECT_SAME(kNotReady, CUDA_ERROR_NOT_READY);
  EXPECT_SAME(kCaptureImplicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_SAME(kIntegrated, CU_DEVICE_ATTRIBUTE_INTEGRATED);
  EXPECT_SAME(kVirtualMemory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  EXPECT_SAME(kDescriptorExport, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  EXPECT_SAME(kRdmaWithVirtualMemory, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  EXPECT_SAME(kCaptureRuined, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  EXPECT_SAME(kRelaxedMode, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_SAME(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
  EXPECT_SAME(kEventDisableTiming, CU_EVENT_DISABLE_TIMING);
  EXPECT_SAME(kNoDestructorSync, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  EXPECT_SAME(kMoveUserObject, CU_GRAPH_USER_OBJECT_MOVE);
  EXPECT_SAME(kAlreadyRegistered, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  EXPECT_SAME(kPortableAndMapped, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  EXPECT_SAME(kEventInterprocess, CU_EVENT_INTERPROCESS);
  EXPECT_SAME(kLazyPeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  EXPECT_SAME(kAtLeast, CU_STREAM_WAIT_VALUE_GEQ);
  EXPECT_SAME(kPoolReserved, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
  EXPECT_SAME(kPoolUsed, CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
  EXPECT_SAME(kHostPointerForRegistered,
              CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
  EXPECT_SAME(kUsesHostPageTables,
              CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES);
  EXPECT_SAME(kPinnedAllocation, CU_MEM_ALLOCATION_TYPE_PINNED);
  EXPECT_SAME(kDescriptorHandle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  EXPECT_SAME(kHostNumaId, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
  EXPECT_SAME(kPortable, CU_MEMHOSTREGISTER_PORTABLE);
  EXPECT_SAME(kHostNumaLocation, CU_MEM_LOCATION_TYPE_HOST_NUMA);
  EXPECT_SAME(kDeviceLocation, CU_MEM_LOCATION_TYPE_DEVICE);
  EXPECT_SAME(kReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_SAME(kPointerDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
  EXPECT_SAME(kPointerContext, CU_POINTER_ATTRIBUTE_CONTEXT);
  EXPECT_SAME(kPointerSyncMemops, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
  EXPECT_SAME(kPointerBufferId, CU_POINTER_ATTRIBUTE_BUFFER_ID);
  EXPECT_SAME(kPointerIsLegacyIpcCapable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
  EXPECT_SAME(kPointerHandleTypes, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES);
  EXPECT_SAME(kContextSyncMemops, CU_CTX_SYNC_MEMOPS);
  EXPECT_SAME(kPointerRangeStart, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
  EXPECT_SAME(kPointerRangeSize, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
}

TEST(DriverAbi, StructsAreThoseOfCudaH) {
  EXPECT_SAME(sizeof(AllocationProperties), sizeof(CUmemAllocationProp));
  EXPECT_SAME(offsetof(AllocationProperties, location), offsetof(CUmemAllocationProp, location));
  EXPECT_SAME(offsetof(AllocationProperties, rdma_capable),
              offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable));
  EXPECT_SAME(sizeof(Access), sizeof(CUmemAccessDesc));
  EXPECT_SAME(offsetof(Access, flags), offsetof(CUmemAccessDesc, flags));
}

}  // namespace
}  // namespace millpond::cu
#else
TEST(DriverAbi, AgreesWithCudaH) { GTEST_SKIP() << "needs cuda.h"; }
#endif
