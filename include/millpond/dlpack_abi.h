/* The structures of DLPack 1.x, under names that cannot clash with dlpack.h. Casts are safe. */
#ifndef MILLPOND_DLPACK_ABI_H
#define MILLPOND_DLPACK_ABI_H

#include <stdint.h>

#define MILLPOND_DL_MAJOR 1
#define MILLPOND_DL_MINOR 3

enum millpond_dl_device_type {
  MILLPOND_DL_CPU = 1,
  MILLPOND_DL_CUDA = 2,
  MILLPOND_DL_CUDA_HOST = 3,
  MILLPOND_DL_ROCM = 10,
  MILLPOND_DL_ROCM_HOST = 11,
  MILLPOND_DL_CUDA_MANAGED = 13
};

enum millpond_dl_type_code {
  MILLPOND_DL_INT = 0,
  MILLPOND_DL_UINT = 1,
  MILLPOND_DL_FLOAT = 2,
  MILLPOND_DL_COMPLEX = 5,
  MILLPOND_DL_BOOL = 6,
  MILLPOND_DL_LAST_CODE = 17
};

#define MILLPOND_DL_READ_ONLY 1U
#define MILLPOND_DL_IS_COPIED 2U
#define MILLPOND_DL_SUBBYTE_PADDED 4U

typedef struct millpond_dl_device {
  int32_t type;
  int32_t id;
} millpond_dl_device;

typedef struct millpond_dl_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} millpond_dl_dtype;

/* DLTensor. Strides count elements; NULL means row-major. */
typedef struct millpond_dl_tensor {
  void* data;
  millpond_dl_device device;
  int32_t ndim;
  millpond_dl_dtype dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
} millpond_dl_tensor;

/* DLManagedTensor. */
typedef struct millpond_dl_managed {
  millpond_dl_tensor tensor;
  void* context;
  void (*deleter)(struct millpond_dl_managed* self);
} millpond_dl_managed;

/* DLManagedTensorVersioned. */
typedef struct millpond_dl_versioned {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(struct millpond_dl_versioned* self);
  uint64_t flags;
  millpond_dl_tensor tensor;
} millpond_dl_versioned;

#endif
