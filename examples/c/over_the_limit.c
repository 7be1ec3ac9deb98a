/* A request past the limit explains itself, and fits once a block is freed. */
#include <millpond/millpond.h>
#include <stdio.h>
#include <stdlib.h>

static void check(millpond_status status) {
  if (status == MILLPOND_OK) return;
  fprintf(stderr, "%s\n", millpond_last_error());
  exit(1);
}

int main(void) {
  const size_t size = (size_t)48 << 20;
  int gpus = 0;
  const int device = millpond_cuda_device_count(&gpus) == MILLPOND_OK ? 0 : MILLPOND_HOST;
  millpond_library library = 0;
  void* first = NULL;
  void* second = NULL;
  check(millpond_library_named("example", &library));
  check(millpond_set_limit(device, (uint64_t)64 << 20));
  check(millpond_allocate(device, size, MILLPOND_STREAM_LEGACY, library, &first));

  if (millpond_allocate(device, size, MILLPOND_STREAM_LEGACY, library, &second) != MILLPOND_OK) {
    puts(millpond_last_error());
    check(millpond_free(first));
    check(millpond_allocate(device, size, MILLPOND_STREAM_LEGACY, library, &second));
    puts("Now it fits.");
  }
  check(millpond_free(second));
  return 0;
}
