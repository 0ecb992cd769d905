// One checked call, from its arguments to its result.
#pragma once

#include "plans.h"
#include "walk.h"

namespace neuraltypes {

class Call {
 public:
  Call(py::handle site, HeldPlan plan, const Arguments& arguments)
      : site_(site), arguments_(arguments), held_(std::move(plan)), walk_(*held_.plan, arguments) {}

  Walk& walk() { return walk_; }

  // Also tags the result, if it passes.
  bool result_passes(PyObject* result) {
    return RARELY(!held_.plan->checks_outputs) || walk_.outputs_pass(result);
  }

  // Returns the `Pending` of `checking/calls.py` that carries on from here, and has the last word.
  [[gnu::noinline, gnu::cold]] py::object in_python() const {
    return runtime->adopt(site_, held_.plan->source, arguments_.args(), arguments_.kwargs(),
                          walk_.sizes().to_python(), walk_.seen().to_python(), walk_.started());
  }

  PyObject* plan_owner() const { return held_.owner.ptr(); }

 private:
  py::handle site_;
  const Arguments& arguments_;
  const HeldPlan held_;
  Walk walk_;
};

}  // namespace neuraltypes
