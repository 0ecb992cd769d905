// `isinstance`, without its cost for the classes that nearly every value has.
#pragma once

#include <algorithm>
#include <vector>

#include "cpython.h"
#include "tensors.h"

namespace neuraltypes {

class Classes {
 public:
  // Borrows a class or a tuple of them. `None` gives an object that tests false.
  explicit Classes(py::handle classes = Py_None) : classes_(classes) {
    if (classes.is_none()) return;
    for (py::handle cls :
         PyTuple_Check(classes.ptr()) ? held(classes.ptr()) : py::object(py::make_tuple(classes))) {
      if (PyType_Check(cls.ptr())) types_.push_back(as_type(cls));
      ordinary_ = ordinary_ && PyType_CheckExact(cls.ptr());
    }
    if (!types_.empty()) passed_ = types_.front();
  }

  explicit operator bool() const { return !classes_.is_none(); }

  [[gnu::always_inline]] bool has(PyObject* value) const {
    return Py_TYPE(value) == passed_ || search(value);
  }

  // Tells whether an ordinary tensor is sure not to be an instance.
  bool refuse_tensors() const {
    const auto takes_tensors = [](PyTypeObject* cls) { return PyType_IsSubtype(torch.tensor, cls); };
    return ordinary_ && std::none_of(types_.begin(), types_.end(), takes_tensors);
  }

 private:
  [[gnu::noinline]] bool search(PyObject* value) const {
    PyTypeObject* type = Py_TYPE(value);
    if (std::find(types_.begin(), types_.end(), type) != types_.end()) return true;
    for (PyTypeObject* cls : types_) {
      if (PyType_IsSubtype(type, cls)) return true;
    }
    // These cannot pose as another class or be freed, and an abstract class that takes one does so for good.
    const bool builtin = is_plain_builtin(type);
    if (ordinary_ && (builtin || is_exact_tensor(value))) return false;
    const bool passes = checked(PyObject_IsInstance(value, classes_.ptr()));
    if (passes && builtin) passed_ = type;
    return passes;
  }

  py::handle classes_;
  std::vector<PyTypeObject*> types_;
  bool ordinary_ = true;                    // No metaclass has a say.
  mutable PyTypeObject* passed_ = nullptr;  // The class that most values are expected to have.
};

}  // namespace neuraltypes
