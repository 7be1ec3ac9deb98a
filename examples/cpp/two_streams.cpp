// Two streams take turns with one pool's memory, on a GPU if there is one.
#include <iostream>
#include <millpond/millpond.hpp>

int main() try {
  int gpus = 0;
  const int device = millpond_cuda_device_count(&gpus) == MILLPOND_OK ? 0 : MILLPOND_HOST;
  const millpond::Stream first(device);
  const millpond::Stream second(device);
  for (const millpond::Stream* stream : {&first, &second}) {
    const millpond::Buffer buffer(std::size_t{256} << 20, *stream);
    // Work on buffer.data() would be queued on stream->handle() here.
  }
  std::cout << "held " << (millpond::stats(device).peak_held_bytes >> 20) << " MiB\n";
} catch (const millpond::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
