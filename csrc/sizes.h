// Binds and compares the named sizes of one call. Its twin is `checking/sizes.py`.
#pragma once

#include "plan.h"
#include "small_vector.h"
#include "tensors.h"
#include "verdict.h"

namespace neuraltypes {

class Sizes {
 public:
  Sizes(const Plan& plan, const Arguments& arguments) : plan_(plan), arguments_(arguments) {
    for (size_t slot = 0; slot < plan.size_names.size(); ++slot) bound_.push_back({});
  }

  // Compares a shape of the right rank with `leaf`, binding the names that are new.
  [[gnu::always_inline]] Verdict match(const Leaf& leaf, const int64_t* sizes, size_t rank,
                                       const Port& port) {
    if (!leaf.only_names) return match_any(leaf, sizes, rank, port);
    for (const Dim& dim : leaf.sized) {
      if (!match_name(*dim.slot, sizes[dim.axis], port)) return Verdict::fails;
    }
    return Verdict::passes;
  }

  // `undo` takes back every binding that was made after `mark`.
  size_t mark() const { return trail_.size(); }
  void undo(size_t mark);

  // Returns the bindings as `calls.resume` takes them.
  py::dict to_python() const;

  // Whether a formula was passed over because one of its names was not bound yet.
  bool postponed = false;

 private:
  struct Bound {
    const Port* port;  // The port that bound the name. Null until one has.
    int64_t size;      // For a variadic name, where its sizes start in `runs_`.
    uint32_t length;   // For a variadic name, how many they are.
    bool variadic, broadcast;
  };
  struct Change {
    size_t slot;
    Bound before;
  };
  enum class Outcome { known, unbound, unsure };

  [[gnu::always_inline]] bool match_name(size_t slot, int64_t size, const Port& port) {
    if (bound_[slot].port != nullptr) return bound_[slot].size == size;
    bind(slot, {&port, size, 0, false, false});
    return true;
  }
  [[gnu::always_inline]] void bind(size_t slot, const Bound& bound) {
    trail_.push_back({slot, bound_[slot]});
    bound_[slot] = bound;
  }
  Verdict match_any(const Leaf& leaf, const int64_t* sizes, size_t rank, const Port& port);
  void bind_run(size_t slot, const int64_t* sizes, size_t length, const Port& port, bool broadcast);
  Verdict match_formula(const Formula& formula, int64_t size);
  bool match_run(const Run& run, const int64_t* sizes, size_t length, const Port& port);
  Outcome evaluate(const Formula& formula, double& result) const;
  std::optional<double> look_up(const Formula& formula) const;

  const Plan& plan_;
  const Arguments& arguments_;
  SmallVector<Bound, 8> bound_;
  SmallVector<Change, 8> trail_;
  Shape runs_;
};

}  // namespace neuraltypes
