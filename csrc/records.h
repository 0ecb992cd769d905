// Reads the parts of records and mappings. Its twin is `checking/arrays.py`.
#pragma once

#include "runtime.h"

namespace neuraltypes {

// Tells whether the value is of an attrs or pydantic class. Only Python can list its fields.
inline bool has_foreign_fields(PyObject* value) {
  return class_attribute(Py_TYPE(value), runtime->attrs_fields.ptr()) ||
         class_attribute(Py_TYPE(value), runtime->pydantic_fields.ptr());
}

// Returns the entry of a mapping or the field of a dataclass, or a null object.
inline py::object named_part(PyObject* value, bool is_mapping, PyObject* name) {
  if (PyDict_CheckExact(value)) {
    PyObject* found = PyDict_GetItemWithError(value, name);
    if (found == nullptr && PyErr_Occurred()) throw_python_error();
    return held(found);
  }
  const py::object fields = held(class_attribute(Py_TYPE(value), runtime->dataclass_fields.ptr()));
  if (fields && checked(PySequence_Contains(fields.ptr(), name))) return optional_attribute(value, name);
  const bool has_entry = is_mapping && checked(PySequence_Contains(value, name));
  return has_entry ? owned(PyObject_GetItem(value, name)) : py::object();
}

// Tells whether `isinstance` would take the value for something that it is not, as it does a proxy.
inline bool poses(PyObject* value) {
  if (is_plain_builtin(Py_TYPE(value))) return false;
  return !owned(PyObject_GetAttr(value, runtime->class_name.ptr())).is(py::type::handle_of(value));
}

}  // namespace neuraltypes
