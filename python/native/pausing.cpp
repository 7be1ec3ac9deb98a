#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "interpreter.hpp"
#include "millpond/pause.h"

namespace millpond::python {
namespace {

std::vector<const char*> as_c_strings(const std::vector<std::string>& texts) {
  std::vector<const char*> pointers;
  pointers.reserve(texts.size());
  for (const std::string& text : texts) pointers.push_back(text.c_str());
  return pointers;
}

nb::dict tags_on(int device) {
  const auto add = [](const millpond_tag_stats* stats, void* by_tag) {
    (*static_cast<nb::dict*>(by_tag))[nb::steal(PyUnicode_DecodeFSDefault(stats->tag))] =
        nb::make_tuple(stats->live_bytes, stats->held_bytes, stats->paused_bytes);
  };
  nb::dict by_tag;
  check(millpond_visit_tags(device, add, &by_tag));
  return by_tag;
}

nb::dict spill_stats(int device) {
  millpond_spill_stats stats{.struct_size = sizeof(stats)};
  check(millpond_get_spill_stats(device, &stats));
  nb::dict fields;
  fields["peak_spilled_bytes"] = stats.peak_spilled_bytes;
  fields["spare_bytes"] = stats.spare_bytes;
  fields["stage_bytes"] = stats.stage_bytes;
  fields["moved_bytes"] = stats.moved_bytes;
  fields["direct_bytes"] = stats.direct_bytes;
  fields["fetched_ahead_bytes"] = stats.fetched_ahead_bytes;
  fields["fetched_on_demand_bytes"] = stats.fetched_on_demand_bytes;
  fields["seconds_moving"] = stats.seconds_moving;
  return fields;
}

bool read_paused(Handle address, std::size_t size, Handle to) {
  int has_copy = 0;
  check(unlocked(
      [&] { return millpond_read_paused(pointer_at(address), size, pointer_at(to), &has_copy); }));
  return has_copy != 0;
}

}  // namespace

void bind_pausing(nb::module_& module) {
  module.def("current_tag", []() -> std::optional<std::string> {
    const char* tag = millpond_current_tag();
    return tag != nullptr ? std::optional(tag) : std::nullopt;
  });
  module.def(
      "set_tag",
      [](const std::optional<std::string>& tag) {
        check(millpond_set_tag(tag ? tag->c_str() : nullptr));
      },
      nb::arg().none());
  module.def("tags", tags_on);
  module.def("pause", [](const std::vector<std::string>& tags, bool discards) {
    const unsigned flags = discards ? MILLPOND_PAUSE_DISCARD : 0;
    check(millpond_pause(as_c_strings(tags).data(), tags.size(), flags));
  });
  module.def("pause_to_disk", [](const std::vector<std::string>& tags, const nb::bytes& folder) {
    check(millpond_pause_to_disk(as_c_strings(tags).data(), tags.size(), folder.c_str()));
  });
  module.def("offload", [](const std::vector<std::string>& tags) {
    check(millpond_offload(as_c_strings(tags).data(), tags.size()));
  });
  module.def("spill_stats", spill_stats);
  module.def("bytes_on_host", [](Handle address) {
    return result_of<std::uint64_t>(millpond_bytes_on_host, pointer_at(address));
  });
  module.def("resume", [](const std::vector<std::string>& tags) {
    check(with_collection([&] { return millpond_resume(as_c_strings(tags).data(), tags.size()); }));
  });
  module.def("read_paused", read_paused);
}

}  // namespace millpond::python
