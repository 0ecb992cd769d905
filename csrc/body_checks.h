// The route of `check` in `checking/body/assertions.py`.
#pragma once

#include "cpython.h"

namespace neuraltypes {

// `plan_for(declared)` gives the native plan, or `None` if the value has to be checked in Python.
// `state` names the variable in which a wrapper keeps its call.
void route_check(py::handle check, py::object plan_for, const char* state);

}  // namespace neuraltypes
