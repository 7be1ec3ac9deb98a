#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "neighbours/messages.hpp"
#include "neighbours/names.hpp"
#include "share/socket.hpp"

namespace millpond::core {

/// What other processes can see of this one: its names, its pools and its waiting requests.
/// Thread-safe. A forked child has its own, and starts unseen.
class Presence {
 public:
  /// Shows a request as waiting, while it lives.
  class Waiting {
   public:
    Waiting(int device, Bytes awaited);
    ~Waiting();
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;

    void set_awaited(Bytes awaited) { awaited_ = awaited; }
    [[nodiscard]] Time since() const { return since_; }

   private:
    friend class Presence;

    const int device_;
    std::atomic<Bytes> awaited_;
    const Time since_;
  };

  static Presence& get();

  void add_pool(int device);
  /// Binds the names that the settings call for, also again if the program has closed them.
  void renew();
  /// Empty while it has no name.
  std::optional<Socket> listener();
  names::Token token();

  /// Only the first call for a device asks the driver.
  Uuid gpu_of(int device);
  /// Empty if no pool of this process is on that GPU.
  std::optional<int> device_of(const Uuid& gpu);
  std::vector<int> devices();
  Description describe();

 private:
  PoolRow describe(int device);

  std::mutex mutex_;
  names::Token token_;
  std::optional<Socket> listener_;
  std::map<int, std::optional<Socket>> lender_names_;  ///< It has an entry for each pool.
  std::map<int, Uuid> gpus_;
  std::list<const Waiting*> waiting_;
};

}  // namespace millpond::core
