#pragma once

// Clang's thread-safety annotations. CI checks them, and other compilers ignore them.
#ifdef __clang__
#define MILLPOND_ANNOTATION(text) __attribute__((text))
#else
#define MILLPOND_ANNOTATION(text)
#endif

namespace millpond::core {

/// Stands for the lock of whichever pool the code is working on. No thread holds two.
struct MILLPOND_ANNOTATION(capability("mutex")) AnyPoolLock {};
inline constexpr AnyPoolLock pool_lock;

}  // namespace millpond::core

#define GUARDED MILLPOND_ANNOTATION(guarded_by(pool_lock))
#define NEEDS_LOCK MILLPOND_ANNOTATION(requires_capability(pool_lock))
#define NEEDS_SHARD MILLPOND_ANNOTATION(requires_shared_capability(pool_lock))
/// Marks what may block, call out of millpond, or take the lock itself.
#define WITHOUT_LOCK MILLPOND_ANNOTATION(locks_excluded(pool_lock))
#define NOT_ANALYSED MILLPOND_ANNOTATION(no_thread_safety_analysis)
