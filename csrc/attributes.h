// Reads attributes as Python does, but without running `nn.Module.__getattr__`, which costs more than a
// check.
#pragma once

#include "cpython.h"

namespace neuraltypes {

void use_module_getattr(const py::function& function);

// Returns the attribute, or a null object if there is none.
py::object read_attribute(PyObject* object, PyObject* name);

// Returns a function that follows these attributes from its one argument.
py::object attribute_path(const py::tuple& names);

}  // namespace neuraltypes
