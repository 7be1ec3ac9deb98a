#include "millpond/neighbours.h"

#include <charconv>

#include "abi/boundary.hpp"
#include "intercept/tap.hpp"
#include "neighbours/appeal.hpp"
#include "neighbours/listing.hpp"
#include "neighbours/presence.hpp"
#include "neighbours/questions.hpp"
#include "neighbours/responder.hpp"
#include "share/sender.hpp"

namespace millpond::abi {
namespace {

[[gnu::constructor]] void connect_layers() {
  Process::connect({join_neighbours, begin_appeal, Sender::shared_bytes,
                    intercept::describe_outside, intercept::transport_in_use});
}

template <class Change>
millpond_status change_lending(const Change& change) {
  return guarded([&] {
    Process::get().change_settings(change);
    for (const int device : Presence::get().devices()) join_neighbours(device);
  });
}

void visit_row(const Listed& row, millpond_process_visitor visit, void* argument) {
  std::vector<const char*> names;
  std::vector<std::uint64_t> values;
  for (const auto& [name, value] : row.figures) {
    names.push_back(name.c_str());
    values.push_back(value);
  }
  const std::string device = device_label(row.device.value_or(0));
  const std::string gpu = "GPU-" + nvml::text_of(row.gpu);
  const millpond_process process{.struct_size = sizeof(process),
                                 .pid = row.id,
                                 .runs_millpond = row.runs_millpond,
                                 .device = row.device ? device.c_str() : nullptr,
                                 .gpu = row.gpu != Uuid{} ? gpu.c_str() : nullptr,
                                 .figure_count = names.size(),
                                 .figure_names = names.data(),
                                 .figure_values = values.data()};
  visit(&process, argument);
}

}  // namespace

extern "C" {

millpond_status millpond_set_lends(int lends) {
  return change_lending([&](Settings& settings) { settings.lends = lends != 0; });
}

millpond_status millpond_set_keep(uint64_t bytes) {
  return change_lending([&](Settings& settings) {
    settings.keep = std::min<Bytes>(bytes, INT64_MAX);  // So that rounding it cannot wrap.
  });
}

millpond_status millpond_set_patience(double seconds) {
  return change_lending([&](Settings& settings) {
    std::array<char, 32> text{};
    settings.patience =
        parse_patience({text.data(), std::to_chars(text.begin(), text.end(), seconds).ptr});
  });
}

millpond_status millpond_list_processes(millpond_process_visitor visit, void* argument) {
  return guarded([&] {
    required(visit, "visit");
    const std::vector<Listed> rows = [] {
      const BlockingScope blocking;
      return list_processes();
    }();
    for (const Listed& row : rows) visit_row(row, visit, argument);
  });
}

millpond_status millpond_trim_process(int pid, uint64_t* bytes) {
  return guarded([&] {
    std::uint64_t& given = required(bytes, "bytes");
    if (pid <= 0) fail(MILLPOND_INVALID_ARGUMENT, pid, " is not a process id");
    const BlockingScope blocking;
    given = request_trim(pid);
  });
}

millpond_status millpond_nvml_gpu_count(unsigned* count) {
  return guarded([&] { required(count, "count") = nvml::gpu_count(); });
}

millpond_status millpond_nvml_used(unsigned gpu, uint64_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = nvml::used_on(gpu); });
}

millpond_status millpond_nvml_visit_processes(unsigned gpu, void (*visit)(int, uint64_t, void*),
                                              void* argument) {
  return guarded([&] {
    for (const nvml::Use& use : nvml::compute_processes_on(gpu)) {
      if (use.bytes) required(visit, "visit")(use.id, *use.bytes, argument);
    }
  });
}

}  // extern "C"
}  // namespace millpond::abi
