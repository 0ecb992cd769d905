// The `Guards` of `checking/declarations/guards.py`: what a declaration read, to be read again.
#pragma once

#include <vector>

#include "memo.h"
#include "watchers.h"

namespace neuraltypes {

class Guards {
 public:
  // The instance, then what each step found.
  using Values = SmallVector<py::object, 16>;

  explicit Guards(py::object python_guards);

  // Tells whether the facts are true. Python is asked once in each epoch.
  bool hold() { return is_tested() ? held_ : test(); }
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

  [[gnu::noinline]] bool test();

  uint64_t tested_ = 0;
  bool held_ = false;
  std::vector<Step> steps_;
};

}  // namespace neuraltypes
