// Fetches what a call will read all at once.
//
// From a wrapper to its ports is a chain of pointers, each to another page. With cold caches every link waits
// for the one before it. So a call leaves a trail of the addresses that it read, and the next call of that
// wrapper prefetches them together. Nothing is ever read through a trail, so a stale one does no harm.
#pragma once

#include <array>
#include <cstdint>

namespace neuraltypes {

[[gnu::always_inline]] inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

struct alignas(64) Trail {
  std::array<const void*, 8> addresses;

  [[gnu::always_inline]] void follow() const {
    for (const void* address : addresses) prefetch(address);
  }
};

// Two wrappers may share one.
[[gnu::always_inline]] inline Trail& trail_of(const void* wrapper) {
  static Trail trails[256];
  return trails[reinterpret_cast<uintptr_t>(wrapper) * uint64_t{0x9E3779B97F4A7C15} >> 56];
}

}  // namespace neuraltypes
