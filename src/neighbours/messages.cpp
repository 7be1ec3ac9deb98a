#include "neighbours/messages.hpp"

namespace millpond::core {
namespace {

constexpr std::array<char, 8> kProtocol{'m', 'p', 'n', 'e', 'a', 'r', '0', '1'};

Message& after_protocol(Message& message) {
  if (message.take<std::array<char, 8>>() != kProtocol) {
    fail(MILLPOND_UNSUPPORTED, "it runs another version of millpond");
  }
  return message;
}

}  // namespace

Message Question::encode() const { return Message().put(kProtocol, kind, gpu, bytes); }

Question Question::decode(Message message) {
  const Question question{after_protocol(message).take<Kind>(), message.take<Uuid>(),
                          message.take<Bytes>()};
  if (question.kind > kTrim) fail(MILLPOND_UNSUPPORTED, "an unknown question");
  return question;
}

Message Description::encode() const {
  Message message;
  message.put(kProtocol, std::uint64_t{pools.size()});
  for (const PoolRow& pool : pools) {
    message.put(pool.device, pool.gpu, pool.waiting_since, std::uint64_t{pool.figures.size()});
    for (const auto& [name, value] : pool.figures) message.put(name, value);
  }
  return message;
}

Description Description::decode(Message message) {
  Description description;
  for (auto pools = after_protocol(message).take<std::uint64_t>(); pools > 0; --pools) {
    PoolRow pool{message.take<std::int32_t>(), message.take<Uuid>(), message.take<Time>()};
    for (auto figures = message.take<std::uint64_t>(); figures > 0; --figures) {
      const auto name = message.take<std::string>();
      pool.figures[name] = message.take<std::uint64_t>();
    }
    description.pools.push_back(std::move(pool));
  }
  return description;
}

Message Outcome::encode() const { return Message().put(kProtocol, given, hindrance); }

Outcome Outcome::decode(Message message) {
  return {after_protocol(message).take<Bytes>(), message.take<std::string>()};
}

}  // namespace millpond::core
