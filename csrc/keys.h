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

inline bool is_list_of_one(PyObject* value) {
  return PyList_CheckExact(value) && PyList_GET_SIZE(value) == 1;
}

template <typename Takes>
[[gnu::noinline]] bool flatten_container(PyObject* value, Key& key, Takes takes, int depth);

// Adds strings, numbers, tuples, lists and dicts by value, and anything else by identity if `takes` it.
// Returns false for a value that cannot be part of a key.
template <typename Takes>
[[gnu::always_inline]] inline bool flatten(PyObject* value, Key& key, Takes takes, int depth = 0) {
  if (PyUnicode_CheckExact(value)) {
    key.push_back(Atom::of_text(value));
  } else if (PyTuple_Check(value) || PyList_CheckExact(value) || PyDict_CheckExact(value)) {
    return flatten_container(value, key, takes, depth + 1);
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

template <typename Takes>
bool flatten_container(PyObject* value, Key& key, Takes takes, int depth) {
  constexpr size_t kMaxAtoms = 4096;
  constexpr int kMaxDepth = 64;
  const Py_ssize_t length = PyDict_CheckExact(value) ? PyDict_GET_SIZE(value) : Py_SIZE(value);
  if (depth > kMaxDepth || key.size() + static_cast<size_t>(length) > kMaxAtoms) return false;
  if (PyDict_CheckExact(value)) {
    key.push_back(Atom::of_length(Atom::dict, length));
    for (Py_ssize_t left = length, position = 0; left > 0; --left) {
      PyObject *name, *item;
      PyDict_Next(value, &position, &name, &item);
      if (!flatten(name, key, takes, depth) || !flatten(item, key, takes, depth)) return false;
    }
    return true;
  }
  if (is_list_of_one(value)) {  // A port's nest of lists is one atom, however deep.
    Py_ssize_t levels = 0;
    for (; levels < kMaxDepth && is_list_of_one(value); ++levels) value = PyList_GET_ITEM(value, 0);
    key.push_back(Atom::of_length(Atom::nest, levels));
    return flatten(value, key, takes, depth);
  }
  if (PyTuple_Check(value) && !PyTuple_CheckExact(value)) {  // Such as `torch.Size`.
    if (!flatten(reinterpret_cast<PyObject*>(Py_TYPE(value)), key, takes, depth)) return false;
  }
  key.push_back(Atom::of_length(PyTuple_Check(value) ? Atom::tuple : Atom::list, length));
  PyObject** items = PySequence_Fast_ITEMS(value);
  return std::all_of(items, items + length, [&](PyObject* item) { return flatten(item, key, takes, depth); });
}

}  // namespace neuraltypes
