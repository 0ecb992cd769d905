// A call that outlives the C stack: that of a coroutine, a generator, or a body that uses `check`.
#pragma once

#include "plans.h"

namespace neuraltypes {

void make_pending_class();

// Checks the arguments, and returns the twin of `Pending` in `checking/calls.py`, or a null object if they
// do not pass. A call `suspends` if other code may run before its result.
py::object begin_call(py::handle site, HeldPlan plan, const Arguments& arguments, bool suspends);

// Tells whether `object` is such a twin, and its walk passes one more value.
bool passes_in(PyObject* object, const HeldPlan& extra, PyObject* value);

}  // namespace neuraltypes
