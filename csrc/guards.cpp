#include "guards.h"

#include "attributes.h"
#include "keys.h"
#include "runtime.h"

namespace neuraltypes {

Guards::Guards(py::object python_guards) : source(std::move(python_guards)) {
  for (py::handle step : source.attr("steps")) {
    steps_.push_back({static_cast<Step::Source>(step.attr("source").cast<int>()), step.attr("operand").ptr(),
                      step.attr("owner").cast<size_t>(), step.attr("by_class").cast<bool>()});
  }
}

bool Guards::test() {
  const uint64_t started = epoch;
  bool watched = true;
  for (py::handle pair : source.attr("subjects")()) {
    watched = watch(PyTuple_GET_ITEM(pair.ptr(), 0), PyTuple_GET_ITEM(pair.ptr(), 1)) && watched;
  }
  held_ = source.attr("hold")().cast<bool>();
  tested_ = watched ? started : 0;
  return held_;
}

bool Guards::read(PyObject* instance, Values& values) const {
  values.push_back(held(instance));
  try {
    for (const Step& step : steps_) {
      py::object value = step.source == Step::attribute
                             ? read_attribute(values[step.owner].ptr(), step.operand)
                             : held(step.source == Step::cell ? PyCell_GET(step.operand) : step.operand);
      values.push_back(value ? std::move(value) : runtime->absent);
    }
  } catch (const py::error_already_set& error) {
    // The declaration may not make this read at all on its present path.
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
  return true;
}

bool Guards::make_key(Values& values, Key& key) const {
  // Only Python code knows the order of an OrderedDict, and none may run once the key borrows from a value.
  for (size_t index = 0; index < steps_.size(); ++index) {
    py::object& value = values[index + 1];
    if (!steps_[index].by_class && PyODict_CheckExact(value.ptr())) value = py::tuple(value.attr("items")());
  }
  for (size_t index = 0; index < steps_.size(); ++index) {
    PyObject* value = values[index + 1].ptr();
    if (steps_[index].by_class) {
      const uint64_t version = assigned_class_version(Py_TYPE(value));
      if (version == 0) return false;
      size_t first = 0;
      while (values[first].ptr() != value) ++first;
      key.push_back({Atom::integer, version << 32 | first});
    } else if (!flatten(value, key,
                        [](PyObject*) { return true; })) {  // No row has a mutable object's address.
      return false;
    }
  }
  return true;
}

}  // namespace neuraltypes
