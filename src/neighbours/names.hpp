#pragma once

#include <string>
#include <vector>

#include "device/device.hpp"

/// The abstract socket names by which the processes of one user find each other. The kernel lists
/// them, and drops each when its process ends, however it ends. Every version uses these names.
/// Any user can bind one, so a listed name proves nothing until a connection has shown its owner.
namespace millpond::core::names {

/// Tells one process's names from another's.
using Token = std::string;
Token make_token();

/// Where a process answers.
std::string of_process(const Token& token);
/// Bound while that process lends on this GPU. Nobody connects to it.
std::string of_lender(const Uuid& gpu, const Token& token);
/// Bound by the one asker whose turn it is on this GPU.
std::string of_turn(const Uuid& gpu);

struct Directory {
  /// Throws if the kernel's list cannot be read.
  static Directory read();

  [[nodiscard]] std::vector<Token> processes() const;
  [[nodiscard]] std::vector<Token> lenders(const Uuid& gpu) const;
  [[nodiscard]] bool has_lenders_but(const Token& token) const;

  std::vector<std::string> names;
};

}  // namespace millpond::core::names
