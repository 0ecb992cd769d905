#pragma once

namespace neuraltypes {

// What a check comes to. Anything but `passes` sends the call to the Python walk. The other two differ
// inside a union: after `fails` the next arm is tried, but Python might pass an arm that is `unsure`.
enum class Verdict { passes, fails, unsure };

inline Verdict passes_if(bool condition) { return condition ? Verdict::passes : Verdict::fails; }

}  // namespace neuraltypes
