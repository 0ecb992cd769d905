// Makes building a type that was built before a table lookup, as properties do at every call.
#pragma once

#include "cpython.h"

namespace neuraltypes {

// Instances of these classes never change, so as arguments they are compared by identity.
void set_immutable_classes(const py::tuple& classes);

// Tells whether the value is one of those, `None`, `...` or a bool.
bool is_immutable(PyObject* value);

// Has calls of `cls` remembered, or not. If so, equal arguments must always build the same immutable object.
void memoize_constructor(const py::type& cls, bool on);

}  // namespace neuraltypes
