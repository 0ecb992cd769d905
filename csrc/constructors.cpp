#include "constructors.h"

#include "keys.h"

namespace neuraltypes {
namespace {

constexpr size_t kMaxRemembered = 8192;

// Never destroyed: static destructors run after the interpreter has gone.
auto& built = *new Memo<py::object>(kMaxRemembered);
auto& immutable_classes = *new std::vector<py::object>();

PyObject* construct(PyObject* cls, PyObject* const* values, size_t count, PyObject* names);

bool is_remembered(PyTypeObject* cls) { return cls->tp_vectorcall == construct; }

// A class goes in with its version, so that its calls are forgotten when it is patched.
bool flatten_argument(PyObject* argument, Key& key) {
  return flatten(argument, key, [&key](PyObject* value) {
    if (!PyType_Check(value)) return is_immutable(value);
    const unsigned version = assigned_class_version(as_type(value));
    key.push_back({Atom::integer, version});
    return version != 0 && is_remembered(as_type(value));
  });
}

bool flatten_call(PyObject* cls, const Arguments& arguments, Key& key) {
  if (!flatten_argument(cls, key)) return false;
  for (Py_ssize_t index = 0; index < arguments.positional + arguments.keywords(); ++index) {
    if (!flatten_argument(arguments.values[index], key)) return false;
  }
  if (arguments.names == nullptr) return true;
  key.push_back(Atom::of_length(Atom::dict, arguments.keywords()));
  return flatten_argument(arguments.names, key);
}

py::object build(PyObject* cls, const Arguments& arguments) {
  return owned(PyType_Type.tp_call(cls, arguments.args().ptr(), arguments.kwargs().ptr()));
}

py::object build_and_remember(PyObject* cls, const Arguments& arguments, const Key& key) {
  const StoredKey before(key);
  py::object result = build(cls, arguments);
  Key after;  // A list among the arguments, or the class itself, may have changed meanwhile.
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

bool is_immutable(PyObject* value) {
  if (is_remembered(Py_TYPE(value)) || value == Py_None || value == Py_Ellipsis || PyBool_Check(value))
    return true;
  return std::any_of(immutable_classes.begin(), immutable_classes.end(),
                     [value](const py::object& cls) { return PyObject_TypeCheck(value, as_type(cls)); });
}

void set_immutable_classes(const py::tuple& classes) {
  for (py::handle cls : classes) immutable_classes.push_back(cls.cast<py::type>());
}

// `tp_vectorcall` is what calling the class itself runs. Subclasses do not inherit it.
void memoize_constructor(const py::type& cls, bool on) {
  as_type(cls)->tp_vectorcall = on ? construct : nullptr;
}

}  // namespace neuraltypes
