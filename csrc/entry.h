// `Entry(site).call`: the one function that runs at every checked call.
#pragma once

#include "cpython.h"

namespace neuraltypes {

// A class on the bare C API, because pybind11's dispatch would cost as much as the whole check.
py::object make_entry_class();

}  // namespace neuraltypes
