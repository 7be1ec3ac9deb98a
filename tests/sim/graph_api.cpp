#include "machine.hpp"

namespace millpond::sim {
namespace {

constexpr auto kIllegalState = static_cast<cu::Result>(401);

Graph& graph_of(cu::Graph handle) { return *reinterpret_cast<Graph*>(handle); }

cu::CaptureStatus status_of(Machine& sim, cu::Stream handle) {
  const Stream& stream = sim.stream_of(handle);
  const bool is_legacy = &stream == &sim.contexts.at(stream.device).legacy;
  if (is_legacy && sim.blocking_capturer(stream.device) != nullptr) {
    throw cu::Result{cu::kCaptureImplicit};
  }
  if (!stream.capture) return cu::kNotCapturing;
  return stream.capture->is_ruined ? cu::kCaptureRuined : cu::kCapturing;
}

}  // namespace

SIM_API cuStreamIsCapturing(cu::Stream stream, cu::CaptureStatus* status) {
  return call(__func__, kMayFail, [&](Machine& sim) { *status = status_of(sim, stream); });
}

SIM_API cuStreamGetCaptureInfo_v2(cu::Stream stream, cu::CaptureStatus* status, std::uint64_t* id,
                                  cu::Graph* graph, const void** /*nodes*/,
                                  std::size_t* /*count*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    *status = status_of(sim, stream);
    Graph* capture = sim.stream_of(stream).capture.get();
    if (capture != nullptr && id != nullptr) *id = capture->id;
    if (graph != nullptr) *graph = reinterpret_cast<cu::Graph>(capture);
  });
}

SIM_API cuStreamGetCaptureInfo_v3(cu::Stream stream, cu::CaptureStatus* status,
                                  std::uint64_t* /*id*/, cu::Graph* /*graph*/,
                                  const cu::Node** nodes, const cu::EdgeData** /*edges*/,
                                  std::size_t* count) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    *status = status_of(sim, stream);
    *nodes = sim.stream_of(stream).last_nodes.data();
    *count = sim.stream_of(stream).last_nodes.size();
  });
}

SIM_API cuGraphNodeGetDependencies_v2(cu::Node node, cu::Node* nodes, cu::EdgeData* /*edges*/,
                                      std::size_t* count) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    *count = sim.dependencies.at(node).size();
    if (nodes != nullptr) std::ranges::copy(sim.dependencies.at(node), nodes);
  });
}

SIM_API cuStreamBeginCapture_v2(cu::Stream stream, cu::CaptureMode mode) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    if (reinterpret_cast<std::uintptr_t>(stream) <= cu::kLegacyStream) {
      throw cu::Result{cu::kCaptureUnsupported};
    }
    if (sim.stream_of(stream).capture) throw cu::Result{kIllegalState};
    sim.stream_of(stream).last_nodes.clear();
    sim.stream_of(stream).capture =
        std::make_shared<Graph>(Graph{++sim.last_handle, mode == cu::kGlobalMode});
  });
}

SIM_API cuStreamEndCapture(cu::Stream origin, cu::Graph* graph) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    const std::shared_ptr<Graph> capture = sim.stream_of(origin).capture;
    if (!capture) throw cu::Result{kIllegalState};
    capture->owner = ++sim.last_owner;
    sim.stream_of(origin).capture.reset();
    for (auto& [handle, stream] : sim.streams) {
      if (stream.capture != capture) continue;
      capture->is_ruined = capture->is_ruined || stream.must_rejoin;
      stream.capture.reset();
      stream.must_rejoin = false;
    }
    *graph = capture->is_ruined ? nullptr : reinterpret_cast<cu::Graph>(capture.get());
    if (capture->is_ruined) throw cu::Result{cu::kCaptureInvalidated};
    sim.graphs[capture.get()] = capture;
  });
}

/// An instance is a copy, which holds the user objects too.
SIM_API cuGraphInstantiateWithFlags(cu::Graph* instance, cu::Graph graph, std::uint64_t /*flags*/) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    auto copy = std::make_shared<Graph>(graph_of(graph));
    *instance = reinterpret_cast<cu::Graph>(copy.get());
    sim.graphs.emplace(copy.get(), copy);
  });
}

SIM_API cuGraphLaunch(cu::Graph instance, cu::Stream on) {
  return call(__func__, kGivesBack, [&](Machine& sim) {
    const Graph& graph = graph_of(instance);
    Stream& stream = sim.enter(on);
    sim.launch(stream);
    for (const Range& range : graph.touches) sim.touch(stream, range, graph.owner);
  });
}

SIM_API cuGraphDestroy(cu::Graph graph) {
  return call(__func__, kGivesBack, [&](Machine& sim) { sim.graphs.erase(&graph_of(graph)); });
}

SIM_API cuGraphExecDestroy(cu::Graph instance) { return cuGraphDestroy(instance); }

SIM_API cuUserObjectCreate(cu::UserObject* object, void* argument, cu::Callback destroy,
                           unsigned /*references*/, unsigned /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    sim.objects_in_no_graph[++sim.last_handle] = {argument, destroy};
    *object = reinterpret_cast<cu::UserObject>(sim.last_handle);
  });
}

SIM_API cuGraphRetainUserObject(cu::Graph graph, cu::UserObject object, unsigned /*count*/,
                                unsigned /*flags*/) {
  return call(__func__, kMayFail, [&](Machine& sim) {
    const auto moved = sim.objects_in_no_graph.extract(reinterpret_cast<std::uintptr_t>(object));
    graph_of(graph).objects.emplace_back(moved.mapped().first, moved.mapped().second);
  });
}

}  // namespace millpond::sim
