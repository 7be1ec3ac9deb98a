#pragma once

#include <list>
#include <map>
#include <tuple>

#include "sim/sim.hpp"

namespace millpond::test {

using core::Bytes;

/// What PyTorch's rule would hold on one GPU, if each library followed it: segments of the driver's
/// are kept by stream, and split and merged. A freed block waits only for the work it is given.
class StockModel {
 public:
  /// Memory moves between these only through `bequeath`.
  struct Cache {
    int library;
    int stream;
    int pool = 0;  ///< Of a graph or a tag.

    auto operator<=>(const Cache&) const = default;  // NOLINT(modernize-use-nullptr)
  };
  using Block = core::Address;
  using Awaited = std::vector<sim::WorkRef>;

  Block allocate(const Cache& cache, Bytes size);
  void free(Block block, Awaited awaited);
  /// Once `awaited` is complete, all that `from` has is `to`'s.
  void bequeath(const Cache& from, const Cache& to, Awaited awaited);
  /// Gives back the segments that are wholly free.
  void trim(const std::function<bool(int pool)>& is_chosen);

  [[nodiscard]] Bytes peak() const { return peak_; }

 private:
  struct Piece {
    Bytes size;
    Block segment;
    bool is_free;
  };
  struct Segment {
    Cache cache;
    bool is_small;
  };
  struct Bequest {
    Cache from;
    Cache to;
    Awaited awaited;
  };

  void collect();
  void release(Block block);

  std::map<Block, Piece> pieces_;
  std::map<Block, Segment> segments_;
  std::list<std::pair<Block, Awaited>> freed_;
  std::list<Bequest> bequests_;
  Block end_ = 0;
  Bytes held_ = 0;
  Bytes peak_ = 0;
};

}  // namespace millpond::test
