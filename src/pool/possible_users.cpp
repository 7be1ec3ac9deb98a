#include "pool/possible_users.hpp"

namespace millpond::core {

void PossibleUsers::note_hand_over(Block& block, Parties parties) {
  const Library owner = block.lane->library();
  if (block.reuse == Block::kAtOnce) {
    block.reuse = Block::kAfterOtherStreams;
    block.handed_over_in = submissions_.begin_period();
    block.is_owner_a_recipient = false;
  }
  const Library recipient = parties.has_other_recipients ? 0 : parties.recipient;
  const bool goes_elsewhere =
      (parties.sender != 0 && parties.sender == owner) || (recipient != 0 && recipient != owner);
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
    // A free must not fail with the driver, so the block waits for all streams instead.
  }
}

bool PossibleUsers::can_have_used_holes(const Lane& lane,
                                        std::optional<Submissions::Period> first) {
  if (!first || !lane.stream() || order_.streams().has_only_one()) return false;
  const auto users = since(*first, *lane.stream(), [](Library) { return false; });
  return !users || std::ranges::any_of(*users, [&](auto& user) { return user != lane.stream(); });
}

void PossibleUsers::note_end(Lane& lane) noexcept {
  try {
    if (lane.idle_bytes() > 0) find_witnesses(lane);
  } catch (const Error&) {
    // `may_inherit` looks for the witnesses again.
  }
}

bool PossibleUsers::find_witnesses(Lane& ended) {
  // Another library reaches the lane's blocks only by a hand-over, which has its own wait.
  const auto users = since(ended.stream()->first_period(), *ended.stream(),
                           [&](Library library) { return library != ended.library(); });
  if (!users) return false;
  std::vector<Point> witnesses;
  for (const StreamRef& user : *users) witnesses.push_back(order_.streams().mark(user));
  ended.set_witnesses(std::move(witnesses));
  return true;
}

bool PossibleUsers::may_inherit(const Lane& heir, Lane& predecessor) {
  StreamRegistry& streams = order_.streams();
  if (!StreamRegistry::has_finished(*predecessor.stream())) return false;
  if (!predecessor.has_witnesses() && !find_witnesses(predecessor)) return false;
  return std::ranges::all_of(predecessor.witnesses(), [&](const Point& point) {
    return point.stream == heir.stream() || streams.poll(point);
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
  // Without a context-wide event, only a wait on the host could cover the context.
  if (!streams.has_context_event() && std::ranges::count(users, streams.context()) > 0) return {};
  return users;
}

StreamRef PossibleUsers::stream_of(const Submissions::Entry& entry, const Stream& own) {
  StreamRegistry& streams = order_.streams();
  const auto& [handle, context, thread] = entry.target;
  // Libraries use a stream of their own once, as they start. Naming it would put it in each later
  // fence, and make the next one wait for the backlog of the whole context.
  if (handle > StreamHandle::kPerThread) {
    if (streams.is_unnamed_and_idle(handle)) return nullptr;
    if (const StreamRef* kept = streams.name(handle)) return *kept;
  }
  if (entry.gpu != device_) return nullptr;
  if (entry.is_primary && handle == StreamHandle::kLegacy) return order_.identify(handle);
  if (entry.is_primary && handle == StreamHandle::kPerThread) {
    if (thread == own.thread()) return nullptr;
    if (thread == this_thread_number()) {
      return streams.is_unnamed_and_idle(handle) ? nullptr : order_.identify(handle);
    }
  }
  return streams.context();
}

}  // namespace millpond::core
