#include "abi/arrays.hpp"
#include "millpond/internal.h"
#include "share/peer.hpp"
#include "share/sender.hpp"

namespace millpond::abi {
namespace {

const Export& export_of(const millpond_export* memory) {
  return required(reinterpret_cast<const Export*>(memory), "the export");
}

/// A forked child's copy belongs to no sender.
bool is_inherited(const Export& memory) { return memory.generation != fork_generation(); }

Sender& sender_that_collects() {
  [[maybe_unused]] static const millpond_status added = millpond_add_release_hook(
      [](int /*device*/, void* /*argument*/) { millpond_export_collect(); }, nullptr);
  return Sender::get();
}

std::string_view field_of(const char* bytes, std::size_t size) {
  return {&required(bytes, "a field"), size};
}

CurrentStream asking(millpond_current_stream current) {
  return [current](int device) {
    millpond_stream stream = nullptr;
    if (current != nullptr && current(device, &stream) != 0) {
      fail(MILLPOND_DEVICE_ERROR, "there is no current stream on device ", device);
    }
    return handle_of(stream);
  };
}

Array::Ref open_own(Sender& sender, const SendNote& note, Range part,
                    const CurrentStream& current) {
  using Leased = std::shared_ptr<const Export>;
  auto leased = std::make_unique<Leased>(sender.exports().lease(note.handle, note.number));
  const Export& memory = **leased;
  const StreamHandle stream = current(memory.device);
  order_after_writes(pool_of(memory.device), sender.counters(), note.writes, stream);
  const auto give_back = [](void* argument) {
    auto* last = static_cast<Leased*>(argument);
    if (!is_inherited(**last)) delete last;
  };
  Array::Ref array =
      Array::wrap(layout_of_bytes(memory.device, {memory.first_page + part.begin, part.size}),
                  {give_back, leased.get()}, stream);
  std::ignore = leased.release();
  return array;
}

}  // namespace

extern "C" {

millpond_status millpond_export_create(int device, const void* pointer, uint64_t size,
                                       int torch_minor, millpond_export** memory) {
  return guarded([&] {
    required(memory, "the result") = nullptr;
    const Range range{address_of(pointer), size};
    Pool* pool = Process::get().existing(device);
    const auto backing = pool != nullptr && size > 0 ? pool->backing_of(range) : std::nullopt;
    if (!backing) return;
    Sender& sender = sender_that_collects();
    const Export& made = sender.exports().add(device, range, *backing, sender.name(), torch_minor);
    *memory = reinterpret_cast<millpond_export*>(const_cast<Export*>(&made));
  });
}

void millpond_export_drop(millpond_export* memory, void (*release)(void* argument),
                          void* argument) {
  guarded([&] {
    const Owner owner{release, argument};
    if (is_inherited(export_of(memory))) {
      owner.let_go();
    } else {
      Sender::existing()->exports().drop(export_of(memory), owner);
    }
  });
}

const char* millpond_export_handle(const millpond_export* memory, size_t* size, uint64_t* offset) {
  const char* bytes = nullptr;
  guarded([&] {
    const Export& described = export_of(memory);
    required(size, "size") = described.memory_field.size();
    required(offset, "offset") = described.range.begin - described.first_page;
    bytes = described.memory_field.data();
  });
  return bytes;
}

millpond_status millpond_export_send(millpond_export* memory, millpond_stream stream,
                                     void (*release)(void* argument), void* argument,
                                     millpond_send* send) {
  return guarded([&] {
    millpond_send& fields = required(send, "send") = {};
    if (is_inherited(export_of(memory))) {
      fail(MILLPOND_FORKED, "this memory was exported before the process forked");
    }
    const Sent sent = Sender::existing()->exports().send(export_of(memory), handle_of(stream),
                                                         {release, argument});
    fields.counter_size = sent.counter_field.copy(fields.counter, sizeof(fields.counter));
    fields.counter_offset = sent.counter_index;
    fields.has_event = sent.event.has_value();
    if (sent.event) std::ranges::copy(sent.event->name, fields.event);
  });
}

millpond_status millpond_export_collect() {
  return guarded([] {
    if (Sender* sender = Sender::existing()) sender->collect();
  });
}

int millpond_is_send(const char* counter, size_t counter_size) {
  return counter != nullptr && has_send_note({counter, counter_size});
}

millpond_status millpond_send_open(const char* handle, size_t handle_size, uint64_t offset,
                                   uint64_t size, const char* counter, size_t counter_size,
                                   millpond_current_stream current, millpond_array** array) {
  return make_array(array, [&] {
    const SendNote note = send_note_in(field_of(counter, counter_size));
    const MemoryField memory = MemoryField::decode(field_of(handle, handle_size));
    const Bytes mapped = memory.pages.range().size;
    if (memory.sender != note.handle.sender || size == 0 || size > mapped ||
        offset > mapped - size) {
      fail(MILLPOND_INVALID_ARGUMENT, "the fields of the shared tensor do not belong together");
    }
    if (Sender* own = Sender::named(note.handle.sender))
      return open_own(*own, note, {offset, size}, asking(current));
    return Peer::open(note, memory.pages, {offset, size}, asking(current));
  });
}

millpond_status millpond_send_skip(const char* counter, size_t counter_size,
                                   millpond_current_stream current) {
  return guarded([&] {
    const SendNote note = send_note_in(field_of(counter, counter_size));
    Sender* own = Sender::named(note.handle.sender);
    if (own == nullptr) {
      Peer::skip(note, asking(current));
      return;
    }
    own->exports().decline(note.handle, note.number);
    const int device = note.handle.device();
    order_after_writes(pool_of(device), own->counters(), note.writes, asking(current)(device));
  });
}

}  // extern "C"
}  // namespace millpond::abi
