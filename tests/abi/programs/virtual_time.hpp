#pragma once

namespace millpond::test {

/// From now on, the process's steady clock moves only when such a thread reads it or sleeps, and
/// those sleeps take no real time. So a wait with a bound ends quickly, and alike in every run.
void let_this_thread_drive_time();

}  // namespace millpond::test
