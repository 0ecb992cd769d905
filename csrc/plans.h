// Finds the plan for a call: reads what the instance declares, and remembers the plan that it gave.
#pragma once

#include "memo.h"
#include "plan.h"

namespace neuraltypes {

// A plan and the Python object that owns it, which a call holds in case the plan is forgotten meanwhile.
struct HeldPlan {
  py::object owner;
  const Plan* plan = nullptr;
};

class Plans {
 public:
  Plans(py::handle site, bool reads_inputs, bool reads_outputs)
      : site_(site), reads_inputs_(reads_inputs), reads_outputs_(reads_outputs) {}

  HeldPlan find(const Arguments& arguments);

  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr size_t kMaxPlans = 256;

  HeldPlan look_up(const py::object& inputs, const py::object& outputs);
  HeldPlan build(const py::object& inputs, const py::object& outputs) const;

  py::handle site_;
  bool reads_inputs_, reads_outputs_;
  HeldPlan without_instance_;
  Memo<HeldPlan> by_declaration_{kMaxPlans};
};

}  // namespace neuraltypes
