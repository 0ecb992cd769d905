// Tells the compiler which way an ordinary call goes, so that its code is one run of cache lines.
#pragma once

namespace neuraltypes {

[[gnu::always_inline]] inline bool rarely(bool condition) {
#ifdef __GNUC__
  return __builtin_expect(condition, false);
#else
  return condition;
#endif
}

[[gnu::always_inline]] inline bool usually(bool condition) { return !rarely(!condition); }

}  // namespace neuraltypes
