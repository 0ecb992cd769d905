#include "constructors.h"

#include <cstring>

#include "memo.h"

namespace neuraltypes {
namespace {

constexpr size_t kMaxRemembered = 8192;
constexpr size_t kMaxAtoms = 64;

// Never destroyed: static destructors run after the interpreter has gone.
auto& built = *new Memo<py::object>(kMaxRemembered);
auto& immutable_classes = *new std::vector<py::object>();

PyObject* construct(PyObject* cls, PyObject* const* values, size_t count, PyObject* names);

bool is_immutable(PyObject* value) {
  if (Py_TYPE(value)->tp_vectorcall == construct || value == Py_None || PyBool_Check(value)) return true;
  if (PyType_Check(value)) return as_type(value)->tp_vectorcall == construct;
  return std::any_of(immutable_classes.begin(), immutable_classes.end(),
                     [value](const py::object& cls) { return PyObject_TypeCheck(value, as_type(cls)); });
}

// Returns false for a value that cannot be part of a key.
bool flatten(PyObject* value, Key& key) {
  if (PyUnicode_CheckExact(value)) {
    key.push_back(Atom::of_text(value));
  } else if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(value);
    key.push_back(Atom::of_length(PyTuple_CheckExact(value) ? Atom::tuple : Atom::list, length));
    for (Py_ssize_t index = 0; index < length; ++index) {
      if (key.size() > kMaxAtoms || !flatten(PySequence_Fast_GET_ITEM(value, index), key)) return false;
    }
  } else if (PyLong_CheckExact(value)) {
    int overflow = 0;
    key.push_back({Atom::integer, static_cast<uint64_t>(PyLong_AsLongLongAndOverflow(value, &overflow))});
    return !overflow;
  } else if (PyFloat_CheckExact(value)) {
    const double real = PyFloat_AS_DOUBLE(value);
    uint64_t bits;
    std::memcpy(&bits, &real, sizeof bits);
    key.push_back({Atom::real, bits});
  } else {
    key.push_back(Atom::of_identity(value));
    return is_immutable(value);
  }
  return true;
}

bool flatten_call(PyObject* cls, const Arguments& arguments, Key& key) {
  key.push_back(Atom::of_identity(cls));
  for (Py_ssize_t index = 0; index < arguments.positional + arguments.keywords(); ++index) {
    if (!flatten(arguments.values[index], key)) return false;
  }
  if (arguments.names == nullptr) return true;
  key.push_back(Atom::of_length(Atom::dict, arguments.keywords()));
  return flatten(arguments.names, key);
}

py::object build(PyObject* cls, const Arguments& arguments) {
  return owned(PyType_Type.tp_call(cls, arguments.args().ptr(), arguments.kwargs().ptr()));
}

py::object build_and_remember(PyObject* cls, const Arguments& arguments, const Key& key) {
  const StoredKey before(key);
  py::object result = build(cls, arguments);
  Key after;  // A list among the arguments may have changed meanwhile.
  if (flatten_call(cls, arguments, after) && before == after) built.store(after, result);
  return result;
}

PyObject* construct(PyObject* cls, PyObject* const* values, size_t count, PyObject* names) {
  return from_python([&] {
    const Arguments arguments{values, PyVectorcall_NARGS(count), names};
    Key key;
    if (!flatten_call(cls, arguments, key)) return build(cls, arguments).release().ptr();
    if (const py::object* found = built.find(key)) return found->inc_ref().ptr();
    return build_and_remember(cls, arguments, key).release().ptr();
  });
}

}  // namespace

void set_immutable_classes(const py::tuple& classes) {
  for (py::handle cls : classes) immutable_classes.push_back(cls.cast<py::type>());
}

// `tp_vectorcall` is what calling the class itself runs. Subclasses do not inherit it.
void memoize_constructor(const py::type& cls) { as_type(cls)->tp_vectorcall = construct; }

}  // namespace neuraltypes
