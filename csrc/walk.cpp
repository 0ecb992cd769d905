// The walk over the ports of a call.
#include "walk.h"

#include "literals.h"
#include "records.h"

namespace neuraltypes {
namespace {

bool is_list_or_tuple(PyObject* value) { return PyList_Check(value) || PyTuple_Check(value); }

bool is_boxed(PyObject* result) {
  return PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 1 &&
         is_list_or_tuple(PyTuple_GET_ITEM(result, 0));
}

}  // namespace

// Walks one side.
template <typename Side>
bool Walk::passes(Side side) {
  try {
    return USUALLY(plan_.has_slots_for_all) && side() && sizes_.finish();
  } catch (const py::error_already_set& error) {
    // The Python walk meets an ordinary exception again, and knows what to make of it.
    // At the recursion limit, though, a second try at every level would never end.
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_RecursionError)) throw;
    return false;
  }
}

inline bool Walk::port(const Port& port, PyObject* value, bool is_output) {
  if (port.node == 0) {
    // Every class of tensor has a metaclass.
    if (!is_output && plan_.output_tags && RARELY(!PyType_CheckExact(Py_TYPE(value)))) see(value);
    return true;
  }
  port_name_ = port.name;
  const auto otherwise = [&] { return passes_if(any_port(port, value)); };
  return by_head(port.head, port.head.bare, value, is_output, otherwise) == Verdict::passes;
}

void Walk::see(PyObject* value) {
  if (is_tensor(value)) seen_.add(value, stamp_of(value));
}

bool Walk::any_port(const Port& port, PyObject* value) {
  const Verdict verdict = any(*plan_.node_of(port), value, 0);
  if (port.head.bare) port.head.dtype_codes = port.head.leaf->head.dtype_codes;
  return verdict == Verdict::passes;
}

// Inputs

inline bool Walk::inputs() {
  for (const Port& input : plan_.inputs) {
    PyObject* value = input.argument(arguments_);
    if (RARELY(value == nullptr)) {
      if (input.required) return false;
    } else if (USUALLY(value != input.default_value) && RARELY(!port(input, value, false))) {
      return false;
    }
  }
  return RARELY(plan_.more_positional) || RARELY(plan_.more_keywords) ? more_inputs() : true;
}

bool Walk::inputs_pass() {
  return passes([this] { return inputs(); }) &&
         !(RARELY(versionless_) && plan_.sums_arguments && arguments_need_checksums());
}

bool Walk::more_inputs() {
  if (const Port* more = plan_.more_positional) {
    for (Py_ssize_t index = more->position; index < arguments_.positional; ++index) {
      if (!port(*more, arguments_.values[index], false)) return false;
    }
  }
  if (const Port* more = plan_.more_keywords) {
    for (Py_ssize_t index = 0; index < arguments_.keywords(); ++index) {
      PyObject* name = arguments_.name(index);
      const bool is_interned = PyUnicode_CheckExact(name) && PyUnicode_CHECK_INTERNED(name);
      const auto has_name = [&](const Port& input) {
        return input.name == name || (!is_interned && same_text(input.name, name));
      };
      const bool named = std::any_of(plan_.inputs.begin(), plan_.inputs.end(), has_name);
      if (!named && !port(*more, arguments_.keyword(index), false)) return false;
    }
  }
  return true;
}

// Outputs

bool Walk::tag_outputs(Seen& seen, uint64_t started) {
  if (passed_.size() == 0) return true;
  if (plan_.may_need_checksums(versionless_) && outputs_need_checksums()) return false;
  Tagger tagger(seen, started);
  for (const Output& output : passed_) {
    tagger.tag(*output.head, output.tensor.ptr(), output.stamp);
    if (plan_.output_tags > 1)
      seen.add(output.tensor.ptr(), output.stamp);  // It may come again, as another type.
  }
  return true;
}

// The commonest result needs no list of what has passed, and leaves nothing to undo.
inline bool Walk::lone_tensor_passes(const Port& port, PyObject* result) {
  if (RARELY(!port.head.bare || !is_exact_tensor(result))) return false;
  const DirectTensor direct(result);
  if (RARELY(!direct)) return false;
  const int64_t stamp = direct.stamp();
  if (port.head.tags && RARELY(plan_.may_need_checksums(stamp == kUnknownStamp))) return false;
  port_name_ = port.name;
  if (RARELY(!fits(port.head, direct))) return false;
  if (port.head.tags) Tagger(seen_, started_).tag(port.head, held(result).ptr(), stamp);
  return true;
}

bool Walk::outputs_pass(PyObject* result) {
  return USUALLY(plan_.outputs.size() == 1 && lone_tensor_passes(*plan_.outputs.first, result)) ||
         any_outputs_pass(result);
}

bool Walk::any_outputs_pass(PyObject* result) {
  on_outputs_ = true;
  versionless_ = false;
  values_ = plain_values_ = 0;
  const Sizes::Mark mark = sizes_.mark();
  const bool is_whole = plan_.outputs.size() == 1 && (!plan_.unpack || is_exact_tensor(result));
  const bool passed =
      passes([&] { return is_whole ? port(*plan_.outputs.first, result, true) : shared_outputs(result); }) &&
      tag_outputs(seen_, started_);
  if (!passed) sizes_.undo(mark);
  passed_.truncate(0);
  return passed;
}

// Shares the result out among the ports.
bool Walk::shared_outputs(PyObject* result) {
  if (RARELY(!PyTuple_CheckExact(result) || plan_.lone_container)) return unusual_outputs(result);
  return outputs_in_order(PySequence_Fast_ITEMS(result), static_cast<size_t>(PyTuple_GET_SIZE(result)));
}

bool Walk::unusual_outputs(PyObject* result) {
  if (is_tensor(result)) return outputs_in_order(&result, 1);
  if (is_list_or_tuple(result)) {
    if (plan_.lone_container && !is_boxed(result)) return outputs_in_order(&result, 1);
    if (static_cast<size_t>(Py_SIZE(result)) > plan_.outputs.size()) return false;
    const py::object values = owned(PySequence_Tuple(result));
    return outputs_in_order(PySequence_Fast_ITEMS(values.ptr()), static_cast<size_t>(Py_SIZE(values.ptr())));
  }
  if (result == Py_None) return plan_.outputs.size() == 0 || outputs_in_order(&result, 1);
  return !poses(result) && !has_foreign_fields(result) && outputs_by_name(result);
}

// Shares out a mapping or dataclass that has the names of the ports. Anything else is one value.
bool Walk::outputs_by_name(PyObject* result) {
  const bool is_mapping = PyDict_Check(result) || (PyType_HasFeature(Py_TYPE(result), Py_TPFLAGS_MAPPING) &&
                                                   runtime->mapping.has(result));
  const NamedParts named(result, is_mapping);
  SmallVector<py::object, 8> parts;
  SmallVector<PyObject*, 8> values;
  bool found_any = false;
  for (const Port& output : plan_.outputs) {
    py::object part = named[output.name];
    if (!part && output.required) return outputs_in_order(&result, 1);
    found_any = found_any || part;
    values.push_back(part.ptr());
    parts.push_back(std::move(part));
  }
  return found_any ? outputs_in_order(values.begin(), values.size()) : outputs_in_order(&result, 1);
}

bool Walk::outputs_in_order(PyObject* const* values, size_t count) {
  if (RARELY(count < plan_.required_outputs || count > plan_.outputs.size())) return false;
  for (size_t index = 0; index < count; ++index) {
    if (USUALLY(values[index]) && RARELY(!port(plan_.outputs.first[index], values[index], true)))
      return false;
  }
  return true;
}

// Checksums. Python takes them, so a call that needs any goes there.

bool Walk::outputs_need_checksums() const {
  const py::object wants = get(get(plan_.source, "allowance"), "wants");
  for (const Output& output : passed_) {
    if (py::bool_(wants(output.tensor, output.stamp))) return true;
  }
  plan_.probing = false;
  plan_.sums_outputs = plan_.sums_outputs && !versionless_;
  return false;
}

bool Walk::arguments_need_checksums() const {
  plan_.sums_arguments =
      plan_.checks_outputs && plan_.source.attr("allowance").attr("calls").cast<int64_t>() > 0;
  return plan_.sums_arguments;
}

// Further values

bool Walk::value_passes(const Plan& extra, PyObject* value) {
  Walk walk(extra, plan_, arguments_);
  walk.on_outputs_ = extra.checks_outputs;
  walk.sizes_.borrow_from(sizes_);
  const Port& only = *(extra.checks_outputs ? extra.outputs : extra.inputs).first;
  // Only Python can tell a name of an absent argument from a mistake.
  if (!walk.passes([&] { return walk.port(only, value, walk.on_outputs_) && walk.sizes_.finish_all(); }))
    return false;
  if (!extra.checks_outputs) return walk.sizes_.give_to(sizes_);
  const size_t seen = seen_.size();
  const bool tagged = walk.tag_outputs(seen_, started_);
  seen_.truncate(seen);
  return tagged;
}

}  // namespace neuraltypes
