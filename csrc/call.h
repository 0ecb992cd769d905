// One checked call, from its arguments to its result.
#pragma once

#include "plans.h"
#include "walk.h"

namespace neuraltypes {

class Call {
 public:
  Call(py::handle site, Plans& plans, const Arguments& arguments)
      : site_(site), arguments_(arguments), held_(plans.find(arguments)), walk_(*held_.plan, arguments) {}

  bool inputs_pass() { return walk_.inputs_pass(); }

  // Checks and tags the result. If it does not pass, the Python walk has the last word, and may throw.
  void finish(PyObject* result) {
    if (held_.plan->checks_outputs && !walk_.outputs_pass(result)) resume_in_python(result);
  }

  PyObject* plan_owner() const { return held_.owner.ptr(); }

 private:
  [[gnu::noinline]] void resume_in_python(py::handle result) const {
    runtime->resume(site_, held_.plan->source, arguments_.args(), arguments_.kwargs(),
                    walk_.sizes().to_python(), walk_.seen().to_python(), walk_.started(), result);
  }

  py::handle site_;
  const Arguments& arguments_;
  const HeldPlan held_;
  Walk walk_;
};

}  // namespace neuraltypes
