// Gets an attribute by a literal name, where pybind11's `attr` would be too slow.
#pragma once

#include <unordered_map>

#include "cpython.h"

namespace neuraltypes {

// `name` must be a literal. Its string is interned once, which also lets CPython's method cache find it.
inline py::object get(py::handle object, const char* name) {
  static auto& strings = *new std::unordered_map<const char*, py::object>;
  auto found = strings.find(name);
  if (found == strings.end()) found = strings.emplace(name, interned(name)).first;
  return owned(PyObject_GetAttr(object.ptr(), found->second.ptr()));
}

inline bool flag(py::handle object, const char* name) { return py::bool_(get(object, name)); }

}  // namespace neuraltypes
