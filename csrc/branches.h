// Tells the compiler which way an ordinary call goes, so that its code is one run of cache lines.
//
// A hint applies to each part of a condition, which only a macro can arrange. So `USUALLY` suits `a && b`,
// and `RARELY` suits `a || b`. Plain `__builtin_expect` claims only 90%, and after thirty such hints the
// ordinary path would itself count as rare.
#pragma once

#ifdef __GNUC__
#define USUALLY(...) __builtin_expect_with_probability(static_cast<bool>(__VA_ARGS__), true, 0.999)
#define RARELY(...) __builtin_expect_with_probability(static_cast<bool>(__VA_ARGS__), false, 0.999)
#else
#define USUALLY(...) static_cast<bool>(__VA_ARGS__)
#define RARELY(...) static_cast<bool>(__VA_ARGS__)
#endif

// Inlines all that a function calls. AddressSanitizer gives each inlined variable a place of its own, and the
// frame would outgrow the margin that CPython keeps on the stack.
#ifdef __SANITIZE_ADDRESS__
#define FLATTEN
#else
#define FLATTEN [[gnu::flatten]]
#endif
