// The plan of `checking/plan.py`, copied into a form that the walk reads without Python.
// Every `PyObject*` here is borrowed from the Python plan, which is immutable and which `Plan` holds.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "classes.h"
#include "cpython.h"

namespace neuraltypes {

struct Port;

struct Formula {
  enum Kind { number, name, lookup, add, subtract, multiply, divide, floor_divide, modulo, power, min, max };

  Kind kind = number;
  double value = 0;                    // Of a number.
  size_t slot = 0;                     // Of a name.
  PyObject* function = nullptr;        // Of a lookup, which takes `arguments`.
  std::vector<const Port*> arguments;  //
  std::vector<Formula> operands;       // Of an operator: left and right.
};

struct Dim {
  int64_t axis = 0;            // Negative if it counts from the end.
  std::optional<size_t> slot;  // Where its name is bound.
  Formula formula;             // Its size, if it has no name.
  bool broadcast = false;
};

// A named run of axes, with the numbers of axes before and after it.
struct Run {
  size_t slot, before, after;
  bool broadcast;
};

// A few objects that have passed some test, known by identity.
class Passed {
 public:
  bool has(PyObject* object) const {
    return std::any_of(objects_.begin(), objects_.end(),
                       [object](auto& known) { return known.ptr() == object; });
  }

  void add(PyObject* object) {
    std::vector<py::object> dropped;  // They die last, as that can run Python code.
    if (objects_.size() >= kLimit) dropped.swap(objects_);
    objects_.push_back(held(object));
  }

  const std::vector<py::object>& objects() const { return objects_; }

 private:
  static constexpr size_t kLimit = 64;
  std::vector<py::object> objects_;
};

struct Leaf {
  PyObject* type = nullptr;
  PyObject* dtypes = nullptr;  // Null if any will do.
  int depth = 0;
  bool any_depth = false, tags = false, sets_tag = false, strict = false, optional = false;
  bool takes_exact_tensor = false;  // Whether its class, if it has one, is no obstacle.
  bool has_shape = false;           // Whether anything is declared about the shape.
  bool has_sizes = false, has_lookups = false;
  bool only_names = false;  // Whether each size is a plain name, and its axis counts from the front.
  int64_t min_rank = 0, max_rank = 0;
  std::vector<Dim> sized;
  std::optional<Run> run;

  // What Python has answered before. Types and dtypes are immutable, so none of it can go stale.
  mutable Passed passed_types, passed_dtypes;
  mutable uint64_t passed_dtype_codes = 0;
  mutable py::object last_tag;  // Tags are immutable too, so tensors share this one.
  mutable int64_t last_stamp = 0;

  bool takes_rank(int64_t rank) const { return min_rank <= rank && rank <= max_rank; }
  bool has_passed_dtype(int32_t code) const { return passed_dtype_codes & bit_for(code); }
  static uint64_t bit_for(int32_t code) { return 0 <= code && code < 64 ? uint64_t{1} << code : 0; }
};

struct Node;

struct Field {
  PyObject* name;
  const Node* node;  // Null leaves the value alone.
  bool required;
};

struct Node {
  enum Kind { leaf, repeated, positional, record, choice, instance, unresolved, undeclared };

  Kind kind = undeclared;
  Classes classes;
  bool keyed = false, overlaps = false;
  std::vector<Field> parts;  // The fields, the arms, or the one item.
  Leaf array;
};

struct Port {
  PyObject* name;
  const Node* node;
  Py_ssize_t position;
  bool required;
  PyObject* default_value;

  PyObject* argument(const Arguments& arguments) const { return arguments.find(position, name); }
};

struct Plan {
  explicit Plan(py::object python_plan);
  Plan(const Plan&) = delete;

  // Shows the garbage collector every reference that the plan owns.
  int traverse(visitproc visit, void* arg) const;

  py::object source;
  py::list kept;  // What `source` does not hold itself, such as interned copies of its names.
  std::deque<Node> nodes;
  std::vector<PyObject*> size_names;  // By slot.

  std::vector<Port> inputs, outputs;
  std::optional<Port> more_positional, more_keywords;
  PyObject* by_name = nullptr;
  bool checks_outputs = false, unpack = false, lone_container = false;
  size_t output_tags = 0, required_outputs = 0;
};

}  // namespace neuraltypes
