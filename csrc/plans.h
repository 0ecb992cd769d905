// Finds the plan for a call. It remembers what `checking/plan_cache.py` has found and learnt.
#pragma once

#include <array>
#include <forward_list>
#include <limits>
#include <unordered_map>

#include "guards.h"
#include "plan.h"

namespace neuraltypes {

// A plan and the Python object that owns it, which a call holds in case the plan is forgotten meanwhile.
struct HeldPlan {
  py::object owner;
  const Plan* plan = nullptr;
};

class Plans {
 public:
  explicit Plans(py::handle site);

  [[gnu::always_inline]] HeldPlan find(const Arguments& arguments) {
    PyObject* instance = asks_instance_ && USUALLY(arguments.positional) ? arguments.values[0] : nullptr;
    const unsigned version = instance ? class_version(Py_TYPE(instance)) : kNoInstance;
    if (RARELY(version != latest_version_ || epoch != latest_epoch_)) return recall(instance);
    if (RARELY(latest_cells_) && !latest_cells_->cells_hold()) return recall(instance);
    return latest_;
  }

  // The plan that most calls get, if there is one. It may be stale.
  const HeldPlan& latest() const { return latest_; }

  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr unsigned kNoInstance = std::numeric_limits<unsigned>::max();
  static constexpr size_t kMaxPlans = 2048, kMaxRows = 4096, kMaxVersions = 8192;

  // What the inputs and the outputs declare: each a dict, `None` or `...`.
  using Sides = std::array<py::object, 2>;

  struct Row {
    HeldPlan plan;      // Null if one of `sides` is null, and so has to be evaluated.
    const Port* ports;  // Those of the plan, so that both can be fetched at once.
    Sides sides;
  };

  // One path through the declarations of a class.
  struct Path {
    Guards guards;
    Memo<Row> rows{kMaxRows};
  };
  // Python code can run during a search, and add a path. A list lets the search go on.
  using Paths = std::forward_list<Path>;

  [[gnu::noinline]] HeldPlan recall(PyObject* instance);
  Paths* paths_of(unsigned version);
  [[gnu::noinline]] HeldPlan complete(Sides sides, PyObject* instance);
  [[gnu::noinline, gnu::cold]] HeldPlan evaluate(PyObject* instance, unsigned version);
  void keep(const py::tuple& lesson, unsigned version);
  HeldPlan look_up(Sides sides, bool* was_known = nullptr);
  void set_latest(HeldPlan plan, unsigned version, const Guards* cells = nullptr);

  // All that most calls read: a plan that serves every instance of a class for as long as the epoch lasts.
  bool asks_instance_;
  unsigned latest_version_ = 0;
  uint64_t latest_epoch_ = 0;
  const Guards* latest_cells_ = nullptr;  // If it also rests on cells.
  HeldPlan latest_;

  unsigned recent_version_ = 0;
  unsigned searches_ = 0;  // How many are under way. No path is dropped meanwhile.
  Paths* recent_paths_ = nullptr;

  py::object cache_;
  Sides given_;
  std::array<bool, 2> reads_;
  std::unordered_map<unsigned, Paths> by_version_;
  Memo<HeldPlan> by_declaration_{kMaxPlans};
};

}  // namespace neuraltypes
