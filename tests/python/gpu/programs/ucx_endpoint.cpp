// One end of a UCX connection, for ctypes. Each function returns 0 if it succeeds.
#if __has_include(<ucp/api/ucp.h>)
#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <array>
#include <cstring>

namespace {

ucp_context_h context = nullptr;
ucp_worker_h worker = nullptr;
ucp_ep_h endpoint = nullptr;
int opened_handles = 0;

struct IpcHandle {
  std::array<char, 64> bytes;
};

int finish(ucs_status_ptr_t request, char* protocol = nullptr, size_t capacity = 0) {
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  if (protocol != nullptr) {
    ucp_request_attr_t answer{};
    answer.field_mask =
        UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE;
    answer.debug_string = protocol;
    answer.debug_string_size = capacity;
    ucp_request_query(request, &answer);
  }
  while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
  const ucs_status_t status = ucp_request_check_status(request);
  ucp_request_free(request);
  return status;
}

}  // namespace

extern "C" {

/// UCX finds this before the driver's, so the opens that succeed can be counted.
int cuIpcOpenMemHandle_v2(void* pointer, IpcHandle handle, unsigned flags) {
  void* const drivers = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuIpcOpenMemHandle_v2");
  const int result =
      reinterpret_cast<decltype(&cuIpcOpenMemHandle_v2)>(drivers)(pointer, handle, flags);
  opened_handles += result == 0 ? 1 : 0;
  return result;
}

int count_opened_handles() { return opened_handles; }

int start(char* address, size_t capacity) {
  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
  wanted.features = UCP_FEATURE_TAG;
  const ucp_worker_params_t defaults{};
  ucp_worker_attr_t answer{};
  answer.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  if (ucp_init(&wanted, nullptr, &context) != UCS_OK ||
      ucp_worker_create(context, &defaults, &worker) != UCS_OK ||
      ucp_worker_query(worker, &answer) != UCS_OK || answer.address_length > capacity) {
    return 1;
  }
  std::memcpy(address, answer.address, answer.address_length);
  return 0;
}

int connect_to(const ucp_address_t* address) {
  ucp_ep_params_t peer{};
  peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  peer.address = address;
  const ucp_request_param_t plain{};
  if (ucp_ep_create(worker, &peer, &endpoint) != UCS_OK) return 1;
  return finish(ucp_ep_flush_nbx(endpoint, &plain));
}

void make_progress() { ucp_worker_progress(worker); }

int send_bytes(const void* data, size_t size, char* protocol, size_t capacity) {
  const ucp_request_param_t plain{};
  return finish(ucp_tag_send_nbx(endpoint, data, size, 0, &plain), protocol, capacity);
}

int receive_bytes(void* data, size_t size) {
  const ucp_request_param_t plain{};
  return finish(ucp_tag_recv_nbx(worker, data, size, 0, 0, &plain));
}

}  // extern "C"
#endif
