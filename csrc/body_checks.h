// The routes of `check` and `check_variable` in `checking/body/assertions.py`.
#pragma once

#include "cpython.h"

namespace neuraltypes {

// Each function comes with one that takes its other arguments, and gives the native plan, or `None` if the
// value has to be checked in Python. `state` names the variable in which a wrapper keeps its call.
void route_checks(const py::tuple& of_check, const py::tuple& of_variable, const char* state);

}  // namespace neuraltypes
