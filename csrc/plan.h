// The plan of `checking/plan.py`, copied into a form that the walk reads without Python.
// Every `PyObject*` here is borrowed from the Python plan, which is immutable and which `Plan` holds.
//
// Between the layers of a model the caches are cold, and a call costs the lines that it touches. So all that
// an ordinary tensor needs is in the one line of its `Port`, and the rest is behind a pointer.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "classes.h"
#include "cpython.h"

namespace neuraltypes {

// Each name of a size has a slot, and a set of slots is one word. Python walks a plan with more names.
using Slots = uint64_t;
constexpr size_t kMaxSlots = 64;
inline Slots slot_bit(size_t slot) { return Slots{1} << slot; }

struct Formula {
  enum Kind { number, name, lookup, add, subtract, multiply, divide, floor_divide, modulo, power, min, max };

  Kind kind = number;
  double value = 0;                  // Of a number.
  size_t slot = 0;                   // Of a name.
  PyObject* function = nullptr;      // Of a lookup, which takes the arguments of these interned names.
  std::vector<PyObject*> arguments;  //
  std::vector<Formula> operands;     // Of an operator: left and right.
};

struct Dim {
  int64_t axis = 0;            // Negative if it counts from the end.
  std::optional<size_t> slot;  // Where its name is bound.
  bool broadcast = false;
  Formula formula;  // Its size, if it has no name.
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

struct Node;

// All that is needed to check and tag an ordinary tensor, if its shape is a few axes with plain names.
struct Head {
  // In place of a slot: this axis has no name, or neither it nor any later one has.
  static constexpr uint8_t kAnySize = 0xFE, kEnd = 0xFF;

  PyObject* type = nullptr;
  const Node* leaf = nullptr;
  mutable uint64_t dtype_codes = 0;  // A bit for each dtype that is known to pass.
  mutable py::object last_tag;       // The outputs of one call share it, and the next call reuses it.
  std::array<uint8_t, 5> slots{};    // By axis.
  int8_t rank = -1;                  // Negative if the shape is not that simple.
  bool tags = false;
  bool bare = false;  // Whether it serves a tensor that no list is around.

  bool knows_dtype(int32_t code) const { return dtype_codes & bit_for(code); }
  static uint64_t bit_for(int32_t code) { return USUALLY(0 <= code && code < 64) ? uint64_t{1} << code : 0; }
};

// The rest of a leaf.
struct Leaf {
  int64_t min_rank = 0, max_rank = 0;
  int depth = 0;
  bool any_depth = false, strict = false, optional = false;
  bool takes_exact_tensor = false;  // Whether its class, if it has one, is no obstacle.
  bool has_shape = false;           // Whether anything is declared about the shape.
  bool has_lookups = false;
  std::vector<Dim> sized;
  std::optional<Run> run;
  PyObject* dtypes = nullptr;  // Null if any will do.

  // What Python has answered before. Types and dtypes are immutable, so none of it can go stale.
  mutable Passed accepted_types, kept_types, passed_dtypes;

  bool takes_rank(int64_t rank) const { return min_rank <= rank && rank <= max_rank; }
};

struct Field {
  PyObject* name;
  const Node* node;  // Null leaves the value alone.
  bool required;
};

struct Node {
  enum Kind : uint8_t { leaf, repeated, positional, record, choice, instance, unresolved, undeclared };

  Head head;  // Of a leaf, or of the only arm of a union that a tensor can fit.
  Kind kind = undeclared;
  bool keyed = false, plain = false, scoped = false;
  bool overlaps = false, sizes_overlap = false;
  Slots own = 0;  // Of a record: the names that are not those of the scope around it.
  Classes classes;
  std::vector<Field> parts;    // The fields, the arms, or the item and the key.
  PyObject* values = nullptr;  // Of a `Literal`.
  PyObject* bases = nullptr;   // Of a `type[...]`.
  Leaf array;
};

struct alignas(64) Port {
  Head head;  // A copy of its node's. `head.leaf` may be an arm of `node()`.
  PyObject* name;
  PyObject* default_value;
  int32_t position;
  uint32_t node : 31;  // Its place in `Plan::nodes` plus one, or 0 to leave the value alone.
  uint32_t required : 1;

  PyObject* argument(const Arguments& arguments) const { return arguments.find(position, name); }
};
static_assert(sizeof(Port) == 64);

// A run of ports.
struct Ports {
  const Port *first = nullptr, *last = nullptr;

  const Port* begin() const { return first; }
  const Port* end() const { return last; }
  size_t size() const { return static_cast<size_t>(last - first); }
};

struct alignas(64) Plan {
  explicit Plan(py::object python_plan);
  Plan(const Plan&) = delete;

  // Shows the garbage collector every reference that the plan owns.
  int traverse(visitproc visit, void* arg) const;

  const Node* node_of(const Port& port) const { return port.node ? nodes[port.node - 1].get() : nullptr; }
  bool may_need_checksums(bool versionless) const {
    return RARELY(probing) || (RARELY(versionless) && sums_outputs);
  }

  // All that an ordinary call reads is in this first line.
  Ports inputs, outputs;
  const Port *more_positional = nullptr, *more_keywords = nullptr;
  uint32_t output_tags = 0, required_outputs = 0;
  bool checks_outputs = false, unpack = false, lone_container = false;
  bool has_slots_for_all = true;
  // What the plan's `Allowance` has said: that an output may need a checksum though it has a version, that
  // one without a version needs one, and that such an argument does. Each turns false for good.
  mutable bool probing = true, sums_outputs = true, sums_arguments = true;

  py::object source;
  std::vector<Port> ports;
  std::vector<std::unique_ptr<Node>> nodes;
  std::vector<py::object> names;      // Interned copies of those that `source` has.
  std::vector<PyObject*> size_names;  // By slot.
  Slots runs = 0;                     // The variadic names.
};

}  // namespace neuraltypes
