// Reads the parts of records and mappings. Its twin is `checking/arrays.py`.
#pragma once

#include "runtime.h"

namespace neuraltypes {

// Tells whether the value is of an attrs or pydantic class. Only Python can list its fields.
inline bool has_foreign_fields(PyObject* value) {
  return class_attribute(Py_TYPE(value), runtime->attrs_fields.ptr()) ||
         class_attribute(Py_TYPE(value), runtime->pydantic_fields.ptr());
}

// The entries of a mapping and the fields of a dataclass. It borrows the value.
class NamedParts {
 public:
  NamedParts(PyObject* value, bool is_mapping) : value_(value), is_mapping_(is_mapping) {
    if (!PyDict_CheckExact(value))
      fields_ = held(class_attribute(Py_TYPE(value), runtime->dataclass_fields.ptr()));
  }

  // Returns a null object if there is no such part.
  py::object operator[](PyObject* name) const {
    if (PyDict_CheckExact(value_)) {
      PyObject* found = nullptr;
      checked(PyDict_GetItemRef(value_, name, &found));
      return py::reinterpret_steal<py::object>(found);
    }
    if (fields_ && has_field(name)) return optional_attribute(value_, name);
    const bool has_entry = is_mapping_ && checked(PySequence_Contains(value_, name));
    return has_entry ? owned(PyObject_GetItem(value_, name)) : py::object();
  }

 private:
  bool has_field(PyObject* name) const {
    PyObject* fields = fields_.ptr();
    return checked(PyDict_CheckExact(fields) ? PyDict_Contains(fields, name)
                                             : PySequence_Contains(fields, name));
  }

  PyObject* value_;
  bool is_mapping_;
  py::object fields_;
};

// Tells whether `isinstance` would take the value for something that it is not, as it does a proxy.
inline bool poses(PyObject* value) {
  if (is_plain_builtin(Py_TYPE(value))) return false;
  return !owned(PyObject_GetAttr(value, runtime->class_name.ptr())).is(py::type::handle_of(value));
}

}  // namespace neuraltypes
