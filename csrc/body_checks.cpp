#include "body_checks.h"

#include <array>

#include "pending.h"
#include "routes.h"
#include "runtime.h"

namespace neuraltypes {
namespace {

// The plans for the latest declarations, by address. Each is immutable, and a literal is the same object
// at every call.
struct Expectations {
  struct Row {
    py::object declared;
    HeldPlan plan;
  };

  HeldPlan find(PyObject* declared) {
    Row& row = rows[(reinterpret_cast<uintptr_t>(declared) >> 4) % rows.size()];
    if (row.declared.ptr() == declared) return row.plan;
    const py::object owner = plan_for(py::handle(declared));
    if (owner.is_none()) return {};
    const HeldPlan plan{owner, owner.cast<const Plan*>()};
    Row replaced{held(declared), plan};
    std::swap(row, replaced);  // The old one dies once this one is whole.
    return plan;
  }

  const py::object plan_for, state_name;
  std::array<Row, 1021> rows{};
};

Expectations* expectations = nullptr;  // Never destroyed, like `runtime`.

// Returns what the caller of the running function has in the wrapper's variable, if anything.
py::object state_of_wrapper() {
  PyFrameObject* body = PyEval_GetFrame();
  PyFrameObject* wrapper = body ? PyFrame_GetBack(body) : nullptr;
  PyObject* state = wrapper ? PyFrame_GetVar(wrapper, expectations->state_name.ptr()) : nullptr;
  Py_XDECREF(wrapper);
  if (state == nullptr) PyErr_Clear();
  return py::reinterpret_steal<py::object>(state);
}

PyObject* check(PyObject* function, PyObject* const* values, size_t count, PyObject* names) {
  return from_python([&] {
    if (PyVectorcall_NARGS(count) == 2 && names == nullptr) {
      if (!runtime->is_on(runtime->checks)) return Py_NewRef(values[0]);
      const py::object state = state_of_wrapper();
      const HeldPlan extra = state ? expectations->find(values[1]) : HeldPlan();
      if (extra.plan && passes_in(state.ptr(), extra, values[0])) return Py_NewRef(values[0]);
    }
    return interpret(function, values, count, names);
  });
}

}  // namespace

void route_check(py::handle function, py::object plan_for, const char* state) {
  expectations = new Expectations{std::move(plan_for), interned(state)};
  set_route(function, check);
}

}  // namespace neuraltypes
