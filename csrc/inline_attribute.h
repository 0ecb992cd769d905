// Reads and writes one attribute of instances without making a `__dict__` for them.
//
// CPython keeps an instance's attributes in an array behind the object, at an index that the class fixes for
// each name. Building a dict over that array and tearing it down again would cost as much as all the rest of
// a checked call. This does what the interpreter's own specialised loads and stores do instead.
#pragma once

#include <cstdint>

#include "branches.h"
#include "cpython.h"

namespace neuraltypes {

class InlineAttribute {
 public:
  // `probe` is a new instance of the class that is to be fast. It is spent on proving the layout.
  InlineAttribute(py::object name, py::handle probe) : name_(std::move(name)) {
    PyObject* object = probe.ptr();
    if (!kLayoutIsKnown || !PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_INLINE_VALUES)) return;
    offset_ = Py_TYPE(object)->tp_basicsize;
    Values& values = values_of(object);
    set_generically(object, name_.ptr());
    if (!values.valid || values.size != 1 || dict_of(object) != nullptr) return;
    index_ = values.order()[0];
    if (index_ >= values.capacity || values.items()[index_] != name_.ptr()) return;
    const py::object dict = probe.attr("__dict__");
    if (dict_of(object) == dict.ptr()) cls_ = Py_TYPE(object);
  }

  // Borrows the value, or returns null.
  [[gnu::always_inline]] PyObject* of(PyObject* object) const {
    return USUALLY(is_inline(object)) ? values_of(object).items()[index_] : get_generically(object);
  }

  // Bypasses any `__setattr__`.
  [[gnu::always_inline]] void set(PyObject* object, PyObject* value) const {
    // A dict over the array keeps a count of its own, and may be watched.
    if (RARELY(!is_inline(object) || dict_of(object) != nullptr)) return set_generically(object, value);
    Values& values = values_of(object);
    PyObject* old = std::exchange(values.items()[index_], Py_NewRef(value));
    if (RARELY(old)) return Py_DECREF(old);
    values.order()[values.size++] = index_;
  }

 private:
#if PY_VERSION_HEX < 0x03100000 && !defined(Py_GIL_DISABLED)
  static constexpr bool kLayoutIsKnown = true;
#else
  static constexpr bool kLayoutIsKnown = false;
#endif

  // `struct _dictvalues` of CPython's `pycore_dict.h`, in 3.14 and 3.15.
  struct alignas(PyObject*) Values {
    uint8_t capacity, size, embedded, valid;

    PyObject** items() { return reinterpret_cast<PyObject**>(this + 1); }
    // The indices of the attributes, in the order in which they were set.
    uint8_t* order() { return reinterpret_cast<uint8_t*>(items() + capacity); }
  };

  // `MANAGED_DICT_OFFSET` of `pycore_object.h`.
  static PyObject* dict_of(PyObject* object) { return reinterpret_cast<PyObject**>(object)[-3]; }

  Values& values_of(PyObject* object) const {
    return *reinterpret_cast<Values*>(reinterpret_cast<char*>(object) + offset_);
  }

  bool is_inline(PyObject* object) const {
    return USUALLY(Py_TYPE(object) == cls_ && values_of(object).valid && index_ < values_of(object).capacity);
  }

  // The object, or its class, still holds the value.
  [[gnu::noinline]] PyObject* get_generically(PyObject* object) const {
    return ordinary_attribute(object, name_.ptr()).ptr();
  }

  [[gnu::noinline]] void set_generically(PyObject* object, PyObject* value) const {
    checked(PyObject_GenericSetAttr(object, name_.ptr(), value));
  }

  PyTypeObject* cls_ = nullptr;  // Null unless the layout is proved. The caller keeps the class alive.
  Py_ssize_t offset_ = 0;
  uint8_t index_ = 0;
  const py::object name_;
};

}  // namespace neuraltypes
