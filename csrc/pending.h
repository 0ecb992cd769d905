// The call of a coroutine, whose result comes after the C stack has unwound.
#pragma once

#include "plans.h"

namespace neuraltypes {

void make_pending_class();

// Checks the arguments, and returns the twin of `Pending` in `checking/calls.py`, or a null object if they
// do not pass.
py::object begin_call(py::handle site, Plans& plans, const Arguments& arguments);

}  // namespace neuraltypes
