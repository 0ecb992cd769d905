#include "plans.h"

#include "runtime.h"

namespace neuraltypes {
namespace {

bool is_getter(PyObject* value) { return Py_IS_TYPE(value, as_type(runtime->getter)); }

// Tells whether what `getter` proves about `function` still holds.
[[gnu::always_inline]] inline bool is_current(PyObject* getter, PyObject* function) {
  if (runtime->getter_code.of(getter) != PyFunction_GET_CODE(function)) return false;
  PyObject* globals = runtime->getter_globals.of(getter);
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(globals); ++index) {
    PyObject* pair = PyTuple_GET_ITEM(globals, index);
    PyObject* now = PyDict_GetItemWithError(PyFunction_GET_GLOBALS(function), PyTuple_GET_ITEM(pair, 0));
    if (now != PyTuple_GET_ITEM(pair, 1)) return false;
  }
  return true;
}

py::object property_function(PyObject* instance, PyObject* name) {
  PyObject* descriptor = class_attribute(Py_TYPE(instance), name);
  if (descriptor == nullptr || !Py_IS_TYPE(descriptor, &PyProperty_Type)) return {};
  PyObject* function = runtime->property_function.of(descriptor);
  return function && PyFunction_Check(function) ? held(function) : py::object();
}

// Returns the `Getter` of `checking/declarations/properties.py` if the property is constant, or else a null object.
py::object constant_getter(PyObject* function, PyObject* instance) {
  PyObject* attributes = existing_dict(function);
  py::object getter =
      held(attributes ? PyDict_GetItemWithError(attributes, runtime->getter_key.ptr()) : nullptr);
  if (!getter || !is_getter(getter.ptr()) || !is_current(getter.ptr(), function)) {
    getter = runtime->examine(held(function), held(instance));
  }
  return runtime->getter_constant.of(getter) == Py_True ? getter : py::object();
}

// Tells whether only the site, its `Side` and the reader hold this dict, and only the dict its lists, as when
// it was written out in the decorator. Nothing can then change it.
bool is_out_of_reach(PyObject* types) {
  if (!PyDict_CheckExact(types) || Py_REFCNT(types) > 3) return false;
  Py_ssize_t position = 0;
  for (PyObject* type = nullptr; PyDict_Next(types, &position, nullptr, &type);) {
    for (; PyList_Check(type) || PyTuple_Check(type); type = PySequence_Fast_GET_ITEM(type, 0)) {
      if (Py_SIZE(type) != 1 || Py_REFCNT(type) > 1) return false;
    }
  }
  return true;
}

// Whatever is not a valid declaration goes in by identity: no plan is built for it, so none is found.
bool flatten(PyObject* types, Key& key) {
  if (!PyDict_CheckExact(types)) {
    key.push_back(Atom::of_identity(types));
    return true;
  }
  key.push_back(Atom::of_length(Atom::dict, PyDict_GET_SIZE(types)));
  Py_ssize_t position = 0;
  for (Py_ssize_t left = PyDict_GET_SIZE(types); left > 0; --left) {
    PyObject *name, *type;
    PyDict_Next(types, &position, &name, &type);
    key.push_back(PyUnicode_CheckExact(name) ? Atom::of_text(name) : Atom::of_identity(name));
    for (int depth = 0; PyList_Check(type) || PyTuple_Check(type); ++depth) {
      if (Py_SIZE(type) != 1 || depth == runtime->max_depth) return false;
      key.push_back(Atom::of_length(Atom::list, 1));
      type = PySequence_Fast_GET_ITEM(type, 0);
    }
    key.push_back(Atom::of_identity(type));
  }
  return true;
}

}  // namespace

Plans::Plans(py::handle site) : site_(site) {
  const auto [reads_inputs, reads_outputs] = site.attr("reads").cast<std::pair<bool, bool>>();
  inputs_ = {reads_inputs ? py::handle(runtime->input_types) : py::handle(), site.attr("input_types")};
  outputs_ = {reads_outputs ? py::handle(runtime->output_types) : py::handle(), site.attr("output_types")};
}

bool Plans::Declared::still_holds() const { return !function || is_current(types.ptr(), function.ptr()); }

HeldPlan Plans::find(const Arguments& arguments) {
  const bool has_a_say = (inputs_.attribute || outputs_.attribute) && arguments.positional;
  PyObject* first = has_a_say ? arguments.values[0] : site_.ptr();
  const unsigned version = class_version(Py_TYPE(first));
  const Settled& known = by_class_[version % by_class_.size()];
  const bool same_class = known.cls == Py_TYPE(first) && known.version == version;
  return same_class && known.inputs.still_holds() && known.outputs.still_holds() ? known.plan
                                                                                 : read_declarations(first);
}

HeldPlan Plans::read_declarations(PyObject* first) {
  PyTypeObject* cls = Py_TYPE(first);
  const unsigned version = class_version(cls);
  PyObject* instance = PyType_IsSubtype(cls, as_type(runtime->typing)) ? first : nullptr;
  Declared inputs = read(inputs_, instance), outputs = read(outputs_, instance);
  HeldPlan plan = look_up(inputs.types, outputs.types);
  if (inputs.settled && outputs.settled && version != 0) {
    Settled settled{cls, version, std::move(inputs), std::move(outputs), plan};
    std::swap(by_class_[version % by_class_.size()], settled);  // The old one dies once this one is whole.
  }
  return plan;
}

Plans::Declared Plans::read(const Side& side, PyObject* instance) {
  py::object types = side.given;
  if (instance && side.attribute) {
    py::object function = property_function(instance, side.attribute.ptr());
    py::object getter = function ? constant_getter(function.ptr(), instance) : py::object();
    if (getter) return {std::move(getter), std::move(function), true};
    types = owned(PyObject_GetAttr(instance, side.attribute.ptr()));
  } else if (types.is(runtime->unset) || types.is_none() || is_out_of_reach(types.ptr())) {
    return {std::move(types), {}, true};
  }
  // Another mapping, such as an OrderedDict, has its own idea of what it holds and in which order.
  if (!PyDict_CheckExact(types.ptr()) && !types.is_none() && runtime->mapping.has(types.ptr())) {
    types = py::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(types);
  }
  return {std::move(types), {}, false};
}

HeldPlan Plans::look_up(const py::object& inputs, const py::object& outputs) {
  Key key;
  const auto make_key = [&] {
    key.truncate(0);
    return flatten(inputs.ptr(), key) && flatten(outputs.ptr(), key);
  };
  if (!make_key()) return build(inputs, outputs);
  if (const HeldPlan* found = by_declaration_.find(key)) return *found;
  const StoredKey before(key);
  HeldPlan built = build(inputs, outputs);
  // Another thread may have changed a dict meanwhile.
  if (make_key() && before == key) by_declaration_.store(key, built);
  return built;
}

HeldPlan Plans::build(const py::object& inputs, const py::object& outputs) const {
  const py::object owner = runtime->native_plan(site_, inputs, outputs);
  return {owner, owner.cast<const Plan*>()};
}

int Plans::traverse(visitproc visit, void* arg) const {
  Py_VISIT(inputs_.given.ptr());
  Py_VISIT(outputs_.given.ptr());
  for (const Settled& settled : by_class_) {
    Py_VISIT(settled.plan.owner.ptr());
    for (const Declared* side : {&settled.inputs, &settled.outputs}) {
      Py_VISIT(side->types.ptr());
      Py_VISIT(side->function.ptr());
    }
  }
  for (const auto& [hash, row] : by_declaration_.rows()) {
    Py_VISIT(row.value.owner.ptr());
    for (const py::object& object : row.key.objects()) Py_VISIT(object.ptr());
  }
  return 0;
}

}  // namespace neuraltypes
