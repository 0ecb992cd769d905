#include "attributes.h"

#include <array>

namespace neuraltypes {
namespace {

struct Modules {
  py::object getattr;
  py::object getattr_name = interned("__getattr__");
  py::object getattribute_name = interned("__getattribute__");
  PyObject* getattribute = class_attribute(&PyBaseObject_Type, getattribute_name.ptr());
  // Where `nn.Module.__getattr__` looks, in its order.
  std::array<py::object, 3> tables{interned("_parameters"), interned("_buffers"), interned("_modules")};

  mutable std::array<unsigned, 8> ordinary{};  // The versions of a few classes that are.

  // Tells whether the class finds attributes as `nn.Module` does.
  bool is_ordinary(PyTypeObject* cls) const {
    const unsigned version = class_version(cls);
    if (version != 0 && ordinary[version % ordinary.size()] == version) return true;
    if (class_attribute(cls, getattr_name.ptr()) != getattr.ptr() ||
        class_attribute(cls, getattribute_name.ptr()) != getattribute) {
      return false;
    }
    ordinary[version % ordinary.size()] = version;
    return true;
  }
};
const Modules* modules = nullptr;  // Never destroyed: static destructors run after the interpreter has gone.

PyObject* follow(PyObject* names, PyObject* first) {
  return from_python([&] {
    py::object value = held(first);
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(names); ++index) {
      PyObject* name = PyTuple_GET_ITEM(names, index);
      py::object found = read_attribute(value.ptr(), name);
      value = found ? std::move(found) : owned(PyObject_GetAttr(value.ptr(), name));  // For Python's error.
    }
    return value.release().ptr();
  });
}

PyMethodDef follow_definition = {"attribute_path", follow, METH_O, nullptr};

}  // namespace

void use_module_getattr(const py::function& function) { modules = new Modules{function}; }

py::object read_attribute(PyObject* object, PyObject* name) {
  PyTypeObject* cls = Py_TYPE(object);
  if (cls->tp_getattro == PyObject_GenericGetAttr || !modules->is_ordinary(cls)) {
    return optional_attribute(object, name);
  }
  if (py::object found = ordinary_attribute(object, name)) return found;
  for (const py::object& table_name : modules->tables) {
    const py::object table = ordinary_attribute(object, table_name.ptr());
    if (!table || !PyDict_CheckExact(table.ptr())) return optional_attribute(object, name);
    PyObject* found = nullptr;
    if (checked(PyDict_GetItemRef(table.ptr(), name, &found))) return owned(found);
  }
  return {};
}

py::object attribute_path(const py::tuple& names) {
  py::tuple path(names.size());
  for (size_t index = 0; index < names.size(); ++index)
    path[index] = interned(names[index].cast<std::string>().c_str());
  return owned(PyCFunction_New(&follow_definition, path.ptr()));
}

}  // namespace neuraltypes
