// Finds the plan for a call: reads what the instance declares, and remembers the plan that it gave.
#pragma once

#include <array>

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
  explicit Plans(py::handle site);

  HeldPlan find(const Arguments& arguments);

  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr size_t kMaxPlans = 2048;

  // Where the inputs or the outputs are declared.
  struct Side {
    py::handle attribute;  // Of a `Typing` instance, if that has a say.
    py::object given;      // The decorator's argument.
  };

  // What one side declares for one call.
  struct Declared {
    py::object types;     // A dict, a `Getter`, `None` or `UNSET`.
    py::object function;  // The property's, if `types` is a `Getter`.
    bool settled = true;  // Whether it is the same for as long as the class and that function are.

    bool still_holds() const;
  };

  // A plan that serves all instances of a class, without asking them.
  struct Settled {
    PyTypeObject* cls = nullptr;  // Only ever compared.
    unsigned version = 0;
    Declared inputs, outputs;
    HeldPlan plan;
  };

  [[gnu::noinline]] HeldPlan read_declarations(PyObject* first);
  static Declared read(const Side& side, PyObject* instance);
  HeldPlan look_up(const py::object& inputs, const py::object& outputs);
  HeldPlan build(const py::object& inputs, const py::object& outputs) const;

  py::handle site_;
  Side inputs_, outputs_;
  std::array<Settled, 8> by_class_;
  Memo<HeldPlan> by_declaration_{kMaxPlans};
};

}  // namespace neuraltypes
