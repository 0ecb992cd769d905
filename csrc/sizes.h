// Binds and compares the named sizes of one call. Its twin is `checking/sizes.py`.
//
// That one follows every arm of a union that fits. This one follows one, and the walk is unsure of a value
// that fits two.
#pragma once

#include <optional>

#include "branches.h"
#include "plan.h"
#include "small_vector.h"
#include "tensors.h"
#include "verdict.h"

namespace neuraltypes {

class Sizes {
 public:
  // A `{...}` reads `arguments`, which are those of a call of `caller`.
  Sizes(const Plan& plan, const Plan& caller, const Arguments& arguments)
      : plan_(plan), caller_(caller), arguments_(arguments) {}

  // Each compares a shape of the right rank, and binds the names that are new. `port` is the port's name.
  // The first binds nothing if it fails.
  [[gnu::always_inline]] bool match(const Head& head, const int64_t* size, PyObject* port) {
    Slots bound = bound_;
    for (const uint8_t *slot = head.slots.data(), *end = slot + head.rank; slot != end; ++slot, ++size) {
      if (*slot == Head::kEnd) break;
      if (*slot == Head::kAnySize) continue;
      if (!(bound >> *slot & 1)) {
        bound |= slot_bit(*slot);
        slots_[*slot] = {*size, port};
      } else if (RARELY(slots_[*slot].size != *size)) {
        return false;
      }
    }
    bound_ = bound;
    return true;
  }
  Verdict match(const Leaf& leaf, const int64_t* sizes, size_t rank, PyObject* port);

  // Ends one side of a call, by checking the axes whose formulas had to wait for a name.
  bool finish() { return USUALLY(waiting() == 0) || check_waiting(0, true) == Verdict::passes; }

  // Likewise, but tells whether every such axis had its names in the end.
  bool finish_all() { return waiting() == 0 || check_waiting(0, false) == Verdict::passes; }

  // `undo` takes back every binding that was made after `mark`.
  struct Mark {
    Slots bound;
    size_t runs, waiting;

    bool operator==(const Mark& other) const {
      return bound == other.bound && runs == other.runs && waiting == other.waiting;
    }
  };
  Mark mark() const { return {bound_, extras_ ? extras_->runs.size() : 0, waiting()}; }
  void undo(const Mark& mark) {
    if (extras_) undo_extras(mark);
    bound_ = mark.bound;
  }

  // Runs `check` in the scope of a record value, where the names in `own` start unbound.
  template <typename Check>
  Verdict in_scope(PyObject* record, Slots own, Check check);

  // For one more value, which has a plan of its own: starts from what the call has bound.
  void borrow_from(const Sizes& call);
  // Gives the call what that value has bound. Returns false, and gives nothing, if there is no room.
  bool give_to(Sizes& call) const;

  // Returns the bindings as `Sizes.adopt` takes them.
  py::dict to_python() const;

 private:
  struct Bound {
    int64_t size;    // For a variadic name, the place of its `RunEntry` in `Extras::runs`.
    PyObject* port;  // The name of the port that bound it.
  };
  // The numbers in front of the sizes of a run. A run that grows by broadcasting gets a new entry.
  enum RunEntry { kLength, kBroadcast, kEarlierEntry, kSizes };
  struct Waiting {
    const Formula* formula;
    int64_t size;
  };
  enum class Outcome { known, unbound, unreadable, unsure };
  // What most calls never need, and so neither build nor destroy.
  struct Extras {
    [[gnu::noinline]] Extras() {}
    [[gnu::noinline]] ~Extras() {}

    Shape runs;
    SmallVector<Waiting, 2> waiting;
    // The names, and the ports, that further values have bound. Their plans may be gone.
    SmallVector<py::object, 4> names, ports;
  };

  Extras& extras() { return extras_ ? *extras_ : extras_.emplace(); }
  size_t waiting() const { return RARELY(extras_) ? extras_->waiting.size() : 0; }
  const int64_t* run_entry(size_t slot) const { return extras_->runs.begin() + slots_[slot].size; }

  bool is_bound(size_t slot) const { return bound_ & slot_bit(slot); }
  [[gnu::always_inline]] bool match_name(size_t slot, int64_t size, PyObject* port) {
    if (is_bound(slot)) return slots_[slot].size == size;
    bind(slot, {size, port});
    return true;
  }
  [[gnu::always_inline]] void bind(size_t slot, const Bound& bound) {
    bound_ |= slot_bit(slot);
    slots_[slot] = bound;
  }
  bool match_run(const Run& run, const int64_t* sizes, size_t length, PyObject* port);
  void bind_run(size_t slot, const int64_t* sizes, size_t length, PyObject* port, bool broadcast);
  void undo_extras(const Mark& mark);
  Verdict match_formula(const Formula& formula, int64_t size);
  Verdict check_waiting(size_t first, bool is_last_chance);
  Outcome evaluate(const Formula& formula, double& result) const;
  Outcome look_up(const Formula& formula, double& result) const;
  py::object looked_up(PyObject* name) const;

  size_t count() const { return plan_.size_names.size() + (extras_ ? extras_->names.size() : 0); }
  PyObject* name_of(size_t slot) const;
  size_t slot_of(PyObject* name) const;
  bool is_run(size_t slot) const { return PyUnicode_READ_CHAR(name_of(slot), 0) == '*'; }
  void copy(const Sizes& from, size_t from_slot, size_t slot, bool is_a_run);

  std::optional<Extras> extras_;
  Slots bound_ = 0;
  const Plan &plan_, &caller_;
  const Arguments& arguments_;
  PyObject* record_ = nullptr;  // The record whose scope is open.
  Bound slots_[kMaxSlots];      // Only those in `bound_` hold anything.
};

template <typename Check>
Verdict Sizes::in_scope(PyObject* record, Slots own, Check check) {
  const Slots hidden = bound_ & own;
  SmallVector<Bound, 8> outer;
  for (size_t slot = 0; slot < kMaxSlots && hidden >> slot; ++slot) {
    if (hidden & slot_bit(slot)) outer.push_back(slots_[slot]);
  }
  // A lookup can throw, and the walk then hands the call's own sizes to Python.
  const auto leave = [&, outer_record = record_] {
    record_ = outer_record;
    bound_ &= ~own;
    for (size_t slot = 0, index = 0; index < outer.size(); ++slot) {
      if (hidden & slot_bit(slot)) bind(slot, outer[index++]);
    }
  };
  const struct Leaving {
    decltype(leave)& run;
    ~Leaving() { run(); }
  } leaving{leave};

  const size_t earlier = waiting();
  record_ = record;
  bound_ &= ~own;
  const Verdict verdict = check();
  return verdict == Verdict::passes && waiting() > earlier ? check_waiting(earlier, false) : verdict;
}

}  // namespace neuraltypes
