#include "pool/possible_users.hpp"

namespace millpond::core {

void PossibleUsers::note_hand_over(Block& block, Parties parties) {
  const Library owner = block.lane->library();
  if (block.reuse == Block::kAtOnce) {
    block.reuse = Block::kAfterOtherStreams;
    block.handed_over_in = submissions_.begin_period();
    block.is_owner_a_recipient = false;
  }
  const bool goes_elsewhere = (parties.sender != 0 && parties.sender == owner) ||
                              (parties.recipient != 0 && parties.recipient != owner);
  block.is_owner_a_recipient = block.is_owner_a_recipient || !goes_elsewhere;
}

void PossibleUsers::note_earlier_hand_over(Block& block) {
  note_hand_over(block, {});
  block.handed_over_in = block.allocated_in;
}

void PossibleUsers::record_streams(Block& block) noexcept {
  if (block.reuse != Block::kAfterOtherStreams) return;
  const auto is_bystander = [&](Library library) {
    return library == block.lane->library() && !block.is_owner_a_recipient;
  };
  try {
    const std::optional<Streams> users =
        since(block.handed_over_in, *block.lane->stream(), is_bystander);
    if (!users) return;
    for (const StreamRef& user : *users) block.record(user);
    block.reuse = Block::kAtOnce;
  } catch (const Error&) {
    // The driver is failing, and freeing must not.
  }
}

bool PossibleUsers::may_inherit(const Lane& heir, Lane& predecessor) {
  StreamRegistry& streams = order_.streams();
  Stream& ended = *predecessor.stream();
  if (!StreamRegistry::has_finished(ended)) return false;
  if (!predecessor.has_witnesses()) {
    // Another library reaches the lane's blocks only by a hand-over, which has its own wait.
    const auto users = since(ended.first_period(), ended,
                             [&](Library library) { return library != heir.library(); });
    if (!users) return false;
    std::vector<Point> witnesses;
    for (const StreamRef& user : *users) witnesses.push_back(streams.mark(user));
    predecessor.set_witnesses(std::move(witnesses));
  }
  return std::ranges::all_of(predecessor.witnesses(), [&](const Point& point) {
    return point.stream == heir.stream() || streams.has_reached(point);
  });
}

std::optional<PossibleUsers::Streams> PossibleUsers::since(
    Submissions::Period first, const Stream& own,
    const std::function<bool(Library)>& is_bystander) {
  StreamRegistry& streams = order_.streams();
  const auto entries = submissions_.since(first);
  if (!entries) return {};
  Streams users = streams.ended_with_work_since(first);
  for (const Submissions::Entry& entry : *entries) {
    if (entry.sole_user != 0 && is_bystander(entry.sole_user)) continue;
    if (const StreamRef user = stream_of(entry, own)) add_once(users, user);
  }
  // Without that event, only a wait on the host could cover the context.
  if (!streams.has_context_event() && std::ranges::count(users, streams.context()) > 0) return {};
  return users;
}

StreamRef PossibleUsers::stream_of(const Submissions::Entry& entry, const Stream& own) {
  StreamRegistry& streams = order_.streams();
  const auto& [handle, context, thread] = entry.target;
  if (handle > StreamHandle::kPerThread) {
    if (const StreamRef* kept = streams.name(handle)) return *kept;
  }
  if (entry.gpu != device_) return nullptr;
  if (entry.is_primary && handle == StreamHandle::kLegacy) return order_.identify(handle);
  if (entry.is_primary && handle == StreamHandle::kPerThread) {
    if (thread == own.thread()) return nullptr;
    if (thread == this_thread_number()) return order_.identify(handle);
  }
  return streams.context();
}

}  // namespace millpond::core
