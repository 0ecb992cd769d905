// The walk over the ports of a call.
#include "walk.h"

namespace neuraltypes {
namespace {

bool is_list_or_tuple(PyObject* value) { return PyList_Check(value) || PyTuple_Check(value); }

bool is_boxed(PyObject* result) {
  return PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 1 &&
         is_list_or_tuple(PyTuple_GET_ITEM(result, 0));
}

}  // namespace

// Walks one side, and again if a formula needed a name that was bound after it.
template <typename Side>
bool Walk::passes(Side side) {
  sizes_.postponed = false;
  try {
    for (int round = 0;; ++round) {
      budget_ = runtime->max_values;
      passed_.truncate(0);
      if (!side()) return false;
      if (round == 1 || !sizes_.postponed) return true;
    }
  } catch (const py::error_already_set& error) {
    // The Python walk meets an ordinary exception again, and knows what to make of it.
    // At the recursion limit, though, a second try at every level would never end.
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_RecursionError)) throw;
    return false;
  }
}

bool Walk::inputs_pass() {
  return passes([this] { return inputs(); });
}

bool Walk::outputs_pass(PyObject* result) {
  on_outputs_ = true;
  const size_t mark = sizes_.mark();
  if (!passes([this, result] { return outputs(result); })) {
    sizes_.undo(mark);
    return false;
  }
  const bool older = runtime->clock == started_;
  for (const Output& output : passed_) {
    const int64_t stamp = tag_output(*output.leaf, output.tensor.ptr(), seen_, older);
    if (plan_.output_tags > 1) seen_.add(output.tensor.ptr(), stamp);  // It may come again, as another type.
  }
  return true;
}

bool Walk::inputs() {
  for (const Port& input : plan_.inputs) {
    PyObject* value = input.argument(arguments_);
    if (value == nullptr ? input.required : value != input.default_value && !port(input, value)) return false;
  }
  return (!plan_.more_positional && !plan_.more_keywords) || more_inputs();
}

bool Walk::more_inputs() {
  if (const auto& more = plan_.more_positional) {
    for (Py_ssize_t index = more->position; index < arguments_.positional; ++index) {
      if (!port(*more, arguments_.values[index])) return false;
    }
  }
  if (const auto& more = plan_.more_keywords) {
    for (Py_ssize_t index = 0; index < arguments_.keywords(); ++index) {
      const bool named = checked(PyDict_Contains(plan_.by_name, arguments_.name(index)));
      if (!named && !port(*more, arguments_.keyword(index))) return false;
    }
  }
  return true;
}

bool Walk::outputs(PyObject* result) {
  if (!plan_.unpack || is_tensor(result)) return outputs_in_order(&result, 1);
  if (is_list_or_tuple(result)) {
    if (plan_.lone_container && !is_boxed(result)) return outputs_in_order(&result, 1);
    if (static_cast<size_t>(Py_SIZE(result)) > plan_.outputs.size()) return false;
    const py::object values = PyTuple_CheckExact(result) ? held(result) : owned(PySequence_Tuple(result));
    return outputs_in_order(PySequence_Fast_ITEMS(values.ptr()), static_cast<size_t>(Py_SIZE(values.ptr())));
  }
  if (result == Py_None) return plan_.outputs.empty() || outputs_in_order(&result, 1);
  return !poses(result) && outputs_by_name(result);
}

// Shares out a mapping or dataclass that has the names of the ports. Anything else is one value.
bool Walk::outputs_by_name(PyObject* result) {
  const bool is_mapping = PyDict_Check(result) || (PyType_HasFeature(Py_TYPE(result), Py_TPFLAGS_MAPPING) &&
                                                   runtime->mapping.has(result));
  SmallVector<py::object, 8> parts;
  SmallVector<PyObject*, 8> values;
  bool found_any = false;
  for (const Port& output : plan_.outputs) {
    py::object part = named_part(result, is_mapping, output.name);
    if (!part && output.required) return outputs_in_order(&result, 1);
    found_any = found_any || part;
    values.push_back(part.ptr());
    parts.push_back(std::move(part));
  }
  return found_any ? outputs_in_order(values.begin(), values.size()) : outputs_in_order(&result, 1);
}

bool Walk::outputs_in_order(PyObject* const* values, size_t count) {
  if (count < plan_.required_outputs || count > plan_.outputs.size()) return false;
  for (size_t index = 0; index < count; ++index) {
    if (values[index] != nullptr && !port(plan_.outputs[index], values[index])) return false;
  }
  return true;
}

inline bool Walk::port(const Port& port, PyObject* value) {
  if (port.node == nullptr) {
    if (!on_outputs_ && plan_.output_tags && is_tensor(value)) seen_.add(value, stamp_of(value));
    return true;
  }
  port_ = &port;
  return check(port.node, value, 0) == Verdict::passes;
}

}  // namespace neuraltypes
