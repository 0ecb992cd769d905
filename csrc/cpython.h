// Every use of CPython beyond its documented API, and shorthands for the documented calls.
#pragma once

#include <pybind11/pybind11.h>

#include "branches.h"

namespace neuraltypes {

namespace py = pybind11;

// Throws the exception that Python has set. A `throw` in each caller would lengthen the code around it.
[[noreturn, gnu::noinline, gnu::cold]] inline void throw_python_error() { throw py::error_already_set(); }

// Takes over a new reference, and throws if the call that should have made it failed.
inline py::object owned(PyObject* result) {
  if (result == nullptr) throw_python_error();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object held(PyObject* borrowed) { return py::reinterpret_borrow<py::object>(borrowed); }

// Throws if `status` is the negative number with which a call reports an exception.
template <typename Number>
Number checked(Number status) {
  if (status < 0) throw_python_error();
  return status;
}

inline py::object interned(const char* text) { return owned(PyUnicode_InternFromString(text)); }

// Reads an int that fits in 64 bits. Most are small enough to be read without a call.
inline int64_t as_int64(PyObject* number) {
  const auto* integer = reinterpret_cast<PyLongObject*>(number);
  return USUALLY(PyLong_CheckExact(number) && PyUnstable_Long_IsCompact(integer))
             ? PyUnstable_Long_CompactValue(integer)
             : py::handle(number).cast<int64_t>();
}

inline PyTypeObject* as_type(py::handle cls) { return reinterpret_cast<PyTypeObject*>(cls.ptr()); }

// Casts a function of any calling convention for a `PyMethodDef`.
template <typename Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// The last step in destroying an instance of a class that `PyType_FromSpec` made.
inline void free_instance(PyObject* self) {
  PyTypeObject* cls = Py_TYPE(self);
  cls->tp_free(self);
  Py_DECREF(cls);
}

// Tells whether the class is written in C, and finds attributes in the usual way.
inline bool is_plain_builtin(PyTypeObject* cls) {
  return !PyType_HasFeature(cls, Py_TPFLAGS_HEAPTYPE) && cls->tp_getattro == PyObject_GenericGetAttr;
}

inline bool same_text(PyObject* first, PyObject* second) {
  return first == second || PyUnicode_Compare(first, second) == 0;
}

// Returns the attribute, or a null object if there is none.
inline py::object optional_attribute(PyObject* object, PyObject* name) {
  PyObject* found = nullptr;
  checked(PyObject_GetOptionalAttr(object, name, &found));
  return py::reinterpret_steal<py::object>(found);
}

// Borrows what a class or its bases hold under `name`, or returns null. No descriptor and no Python
// code runs, and the answer comes from the interpreter's own cache.
inline PyObject* class_attribute(PyTypeObject* cls, PyObject* name) { return _PyType_Lookup(cls, name); }

// Returns a number that changes whenever the class or one of its bases does, or 0 if there is none yet.
// The interpreter's own caches rest on it.
inline unsigned class_version(PyTypeObject* cls) { return cls->tp_version_tag; }

// The same, but 0 only for a class that has changed so often that the interpreter has stopped counting.
inline unsigned assigned_class_version(PyTypeObject* cls) {
  if (class_version(cls) == 0) PyUnstable_Type_AssignVersionTag(cls);
  return class_version(cls);
}

// Does what `object.__getattribute__` does, but returns a null object where that would raise AttributeError.
inline py::object ordinary_attribute(PyObject* object, PyObject* name) {
  PyObject* found = _PyObject_GenericGetAttrWithDict(object, name, nullptr, /*suppress=*/1);
  if (found == nullptr && PyErr_Occurred()) throw_python_error();
  return py::reinterpret_steal<py::object>(found);
}

// Reads one of the `__slots__` of a class, as its descriptor would.
class Slot {
 public:
  Slot(py::handle cls, const char* name) {
    py::object descriptor = cls.attr(name);
    if (!Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)) throw py::type_error("not a slot");
    offset_ = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
  }

  // Borrows the value, which is null if the slot is empty. `object` must be an instance of the class.
  PyObject* of(py::handle object) const { return *address_in(object); }
  PyObject** address_in(py::handle object) const {
    return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

 private:
  Py_ssize_t offset_;
};

// The arguments of a vectorcall. The caller keeps them alive.
struct Arguments {
  PyObject* const* values;
  Py_ssize_t positional;
  PyObject* names;  // A tuple, or null.

  Py_ssize_t keywords() const { return names ? PyTuple_GET_SIZE(names) : 0; }
  PyObject* name(Py_ssize_t index) const { return PyTuple_GET_ITEM(names, index); }
  PyObject* keyword(Py_ssize_t index) const { return values[positional + index]; }

  // Borrows the argument at `position`, or else the one called `wanted`, or else returns null.
  PyObject* find(Py_ssize_t position, PyObject* wanted) const {
    if (position < positional) return values[position];
    // Callers tend to give keywords in the order of the signature.
    const Py_ssize_t guess = position - positional;
    if (USUALLY(guess < keywords() && name(guess) == wanted)) return keyword(guess);
    return names ? search(wanted) : nullptr;
  }

  // `wanted` is interned, so no other interned string can equal it.
  [[gnu::noinline]] PyObject* search(PyObject* wanted) const {
    for (Py_ssize_t index = 0; index < keywords(); ++index) {
      PyObject* given = name(index);
      if (given == wanted) return keyword(index);
      const bool is_interned = PyUnicode_CheckExact(given) && PyUnicode_CHECK_INTERNED(given);
      if (!is_interned && same_text(given, wanted)) return keyword(index);
    }
    return nullptr;
  }

  PyObject* pass_to(py::handle function) const {
    return PyObject_Vectorcall(function.ptr(), values, static_cast<size_t>(positional), names);
  }

  py::object first(Py_ssize_t count) const {
    py::object result = owned(PyTuple_New(count));
    for (Py_ssize_t index = 0; index < count; ++index)
      PyTuple_SET_ITEM(result.ptr(), index, Py_NewRef(values[index]));
    return result;
  }

  py::object args() const { return first(positional); }

  py::dict kwargs() const {
    py::dict result;
    for (Py_ssize_t index = 0; index < keywords(); ++index) result[name(index)] = held(keyword(index));
    return result;
  }
};

// Runs the body of a function that CPython calls directly, turning C++ exceptions into Python's.
template <typename Body>
PyObject* from_python(Body body) {
  try {
    return body();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Raises RecursionError if the C stack is nearly used up. CPython keeps a margin, but a deep nest can outgrow
// it.
inline void require_stack() {
  if (Py_EnterRecursiveCall(" while checking a nested value")) throw_python_error();
  Py_LeaveRecursiveCall();
}

}  // namespace neuraltypes
