#include "inspect/frames.hpp"

#include "base/text.hpp"

namespace millpond::core {

std::string brief(std::string_view text, std::size_t longest) {
  text = text.substr(0, text.find('\n'));
  if (text.size() <= longest) return std::string(text);
  const auto continues_a_character = [](char byte) { return (byte & 0xc0) == 0x80; };
  for (longest -= 3; longest > 0 && continues_a_character(text[longest]);) --longest;
  return concat(text.substr(0, longest), "...");
}

std::string users_frame(const std::string& site) {
  std::istringstream frames(site);
  for (std::string frame; std::getline(frames, frame);) {
    const bool is_code = frame != kOtherThreadsFrame && !frame.ends_with("(<backward>:0)");
    const bool is_installed = frame.find("/site-packages/") != std::string::npos ||
                              frame.find("/dist-packages/") != std::string::npos;
    if (is_code && !is_installed) return innermost_frame(frame);
  }
  return innermost_frame(site);
}

std::string innermost_frame(const std::string& site) {
  constexpr std::size_t kLongestPlace = 64;
  std::string frame = site.substr(0, site.find('\n'));
  if (frame == kOtherThreadsFrame) return frame.substr(0, frame.find(" ("));
  const auto [file, name] = std::pair(frame.find('('), frame.rfind('/'));
  if (name != std::string::npos && file < name) frame.erase(file + 1, name - file);
  const std::size_t place = std::min(frame.find(" ("), frame.size());
  return brief(frame.substr(0, place), kLongestName) + brief(frame.substr(place), kLongestPlace);
}

}  // namespace millpond::core
