#include "abi/boundary.hpp"
#include "intercept/adopted.hpp"
#include "intercept/memory.hpp"
#include "intercept/state.hpp"
#include "intercept/streams.hpp"
#include "intercept/tap.hpp"
#include "millpond/native.h"

namespace millpond::abi {

extern "C" {

millpond_status millpond_install_tap() { return guarded(intercept::install_tap); }

millpond_status millpond_adopt_library(const char* file_name, millpond_library library) {
  return guarded([&] { intercept::adopt(&required(file_name, "file_name"), checked(library)); });
}

millpond_status millpond_claim_streams(const char* file_name, millpond_library library) {
  return guarded(
      [&] { intercept::claim_streams(&required(file_name, "file_name"), checked(library)); });
}

void millpond_expose_stream(millpond_stream stream, millpond_library library) {
  Gpus::get().submissions().expose(StreamHandle{address_of(stream)}, library);
}

millpond_status millpond_get_tap_info(millpond_tap_info* info) {
  return guarded([&] {
    millpond_tap_info found{.state = intercept::checked_state(),
                            .serves = intercept::serves_from_pool(),
                            .sees_submissions = Gpus::get().submissions().are_all_seen()};
    intercept::reason_for_failure().copy(found.reason, sizeof(found.reason) - 1);
    fill(info, found);
  });
}

millpond_status millpond_visit_outside(int device, millpond_holder_visitor visit, void* argument) {
  return guarded([&] {
    required(visit, "visit");
    if (!intercept::is_in_force()) return;
    for (const auto& [name, bytes] : intercept::outside().holders(device)) {
      visit(name, bytes, argument);
    }
  });
}

}  // extern "C"
}  // namespace millpond::abi
