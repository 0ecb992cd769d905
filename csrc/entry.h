// `Entry(site)`: what runs at every checked call.
#pragma once

#include "cpython.h"

namespace neuraltypes {

// A class on the bare C API, because pybind11's dispatch would cost as much as the whole check.
py::object make_entry_class();

// Lets the calls of a wrapper skip its frame. Its last cell but one must hold the `call` of an entry.
void route_wrapper(py::handle wrapper);

}  // namespace neuraltypes
