// Turns a Python value into the key of a `Memo`, without running Python code.
#pragma once

#include <cstring>

#include "memo.h"

namespace neuraltypes {

inline Atom atom_of_float(PyObject* value) {
  const double real = PyFloat_AS_DOUBLE(value);
  uint64_t bits;
  std::memcpy(&bits, &real, sizeof bits);
  return {Atom::real, bits};
}

// Adds strings, numbers, tuples, lists and dicts by value, and anything else by identity if `takes` it.
// Returns false for a value that cannot be part of a key.
template <typename Takes>
bool flatten(PyObject* value, Key& key, Takes takes, int depth = 0) {
  constexpr size_t kMaxAtoms = 4096;
  constexpr int kMaxDepth = 32;
  if (depth > kMaxDepth || key.size() > kMaxAtoms) return false;
  if (PyUnicode_CheckExact(value)) {
    key.push_back(Atom::of_text(value));
  } else if (PyTuple_Check(value) || PyList_CheckExact(value)) {
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(value);
    if (PyTuple_Check(value) && !PyTuple_CheckExact(value)) {
      auto* cls = reinterpret_cast<PyObject*>(Py_TYPE(value));
      key.push_back(Atom::of_identity(cls));
      if (!takes(cls)) return false;
    }
    key.push_back(Atom::of_length(PyTuple_Check(value) ? Atom::tuple : Atom::list, length));
    for (Py_ssize_t index = 0; index < length; ++index) {
      if (!flatten(PySequence_Fast_GET_ITEM(value, index), key, takes, depth + 1)) return false;
    }
  } else if (PyDict_CheckExact(value)) {
    key.push_back(Atom::of_length(Atom::dict, PyDict_GET_SIZE(value)));
    Py_ssize_t position = 0;
    for (Py_ssize_t left = PyDict_GET_SIZE(value); left > 0; --left) {
      PyObject *name, *item;
      PyDict_Next(value, &position, &name, &item);
      if (!flatten(name, key, takes, depth + 1) || !flatten(item, key, takes, depth + 1)) return false;
    }
  } else if (PyLong_CheckExact(value)) {
    int overflow = 0;
    const auto number = static_cast<uint64_t>(PyLong_AsLongLongAndOverflow(value, &overflow));
    key.push_back(overflow ? Atom::of_identity(value) : Atom{Atom::integer, number});
  } else if (PyFloat_CheckExact(value)) {
    key.push_back(atom_of_float(value));
  } else {
    key.push_back(Atom::of_identity(value));
    return takes(value);
  }
  return true;
}

}  // namespace neuraltypes
