#include "whole_program.hpp"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/text.hpp"
#include "player.hpp"

namespace millpond::test {

Verdict run(const WholeProgram& program) {
  constexpr unsigned kMostSeconds = 60;
  void* shared =
      mmap(nullptr, sizeof(Verdict), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto* const verdict = new (shared) Verdict;
  const pid_t child = fork();
  if (child == 0) {
    alarm(kMostSeconds);
    try {
      Player(program, *verdict).play();
    } catch (const std::exception& error) {
      note_fault(*verdict, Verdict::kSafety, core::concat("a call failed: ", error.what()));
    }
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  Verdict result = *verdict;
  munmap(shared, sizeof(Verdict));
  if (status != 0)
    note_fault(result, Verdict::kSafety, core::concat("it ended with status ", status));
  return result;
}

}  // namespace millpond::test
