// The `Guards` of `checking/declarations/guards.py`: what a declaration read, to be read again.
#pragma once

#include <vector>

#include "attributes.h"
#include "keys.h"
#include "runtime.h"
#include "watchers.h"

namespace neuraltypes {

class Guards {
 public:
  // The instance, then what each step found.
  using Values = SmallVector<py::object, 16>;

  explicit Guards(py::object python_guards);

  // Tells whether the facts are true. Python is asked once in each epoch.
  bool hold() { return cells_hold() && (is_tested() ? held_ : test()); }
  bool cells_hold() const {
    return std::all_of(cells_.begin(), cells_.end(),
                       [](const Cell& cell) { return PyCell_GET(cell.cell) == cell.value; });
  }
  bool has_cells() const { return !cells_.empty(); }
  bool is_tested() const { return tested_ == epoch; }
  bool has_steps() const { return !steps_.empty(); }

  // Repeats the steps, which can run Python code. Returns false if one fails.
  bool read(PyObject* instance, Values& values) const;

  // Returns false if no plan can be stored under these values.
  bool make_key(Values& values, Key& key) const;

  const py::object source;

 private:
  struct Step {
    enum Source { object, cell, attribute };

    Source source;
    PyObject* operand;  // Borrowed from the Python guards.
    size_t owner;
    bool by_class;
  };

  struct Cell {
    PyObject *cell, *value;  // Borrowed too.
  };

  [[gnu::noinline]] bool test();

  uint64_t tested_ = 0;
  bool held_ = false;
  std::vector<Cell> cells_;
  std::vector<Step> steps_;
};

[[gnu::always_inline]] inline bool Guards::read(PyObject* instance, Values& values) const {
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

[[gnu::always_inline]] inline bool Guards::make_key(Values& values, Key& key) const {
  // Only Python code knows the order of an OrderedDict, and none may run once the key borrows from a value.
  for (size_t index = 0; index < steps_.size(); ++index) {
    py::object& value = values[index + 1];
    if (!steps_[index].by_class && PyODict_CheckExact(value.ptr())) {
      value = py::make_tuple(py::type::handle_of(value), py::tuple(value.attr("items")()));
    }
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
