#include "order/capture_joins.hpp"

namespace millpond::core {

std::optional<CaptureJoins::Frontier> CaptureJoins::frontier_of(
    const Stream& own, std::span<const StreamRef> others) noexcept {
  try {
    const Capture capture = own.is_registered() ? device_.capture_of(own.handle()) : Capture{};
    if (capture.state != Capture::kActive) return {};
    Frontier frontier{capture.id};
    for (const StreamRef& other : others) {
      if (!other->is_registered() || device_.capture_of(other->handle()) != capture) return {};
      std::ranges::copy(device_.last_nodes(other->handle()), std::back_inserter(frontier.nodes));
    }
    return frontier;
  } catch (const Error&) {
    return {};
  }
}

void CaptureJoins::follow(const Stream& stream) {
  Ancestors& known = ancestors_[stream.serial()];
  const Capture capture = device_.capture_of(stream.handle());
  if (known.capture != capture.id) known = {capture.id};
  if (capture.state != Capture::kActive) return;
  // A stream's ancestors only grow, so the walk stops at those that are known.
  for (std::vector<GraphNode> open = device_.last_nodes(stream.handle()); !open.empty();) {
    const GraphNode node = open.back();
    open.pop_back();
    if (!known.nodes.insert(node).second) continue;
    std::ranges::copy(device_.dependencies_of(node), std::back_inserter(open));
  }
}

bool CaptureJoins::has_joined(const Stream& stream, const Frontier& frontier) const {
  const Ancestors& known = ancestors_.at(stream.serial());
  const auto is_ancestor = [&](GraphNode node) { return known.nodes.contains(node); };
  return known.capture == frontier.capture && std::ranges::all_of(frontier.nodes, is_ancestor);
}

}  // namespace millpond::core
