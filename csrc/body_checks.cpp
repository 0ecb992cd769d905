#include "body_checks.h"

#include <array>

#include "pending.h"
#include "routes.h"
#include "runtime.h"

namespace neuraltypes {
namespace {

// The plans for the latest declarations, by the address of a key: the declaration itself, or the code of the
// lambda that gives it. Each is immutable, and a literal is the same object at every call.
struct Expectations {
  struct Row {
    py::object key;
    HeldPlan plan;  // Null where only Python can tell.
  };

  template <typename Make>
  HeldPlan find(PyObject* key, Make make) {
    Row& row = rows[(reinterpret_cast<uintptr_t>(key) >> 4) % rows.size()];
    if (row.key.ptr() == key) return row.plan;
    const py::object owner = make();
    const HeldPlan plan{owner, owner.is_none() ? nullptr : owner.cast<const Plan*>()};
    Row replaced{held(key), plan};
    std::swap(row, replaced);  // The old one dies once this one is whole.
    return plan;
  }

  const py::object plan_for_check, plan_for_variable, state_name;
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

template <typename Make>
bool is_sure_to_pass(PyObject* value, PyObject* key, Make make) {
  if (!runtime->is_on(runtime->checks)) return true;
  const py::object state = state_of_wrapper();
  const HeldPlan extra = state ? expectations->find(key, make) : HeldPlan();
  return extra.plan && passes_in(state.ptr(), extra, value);
}

PyObject* check(PyObject* function, PyObject* const* values, size_t count, PyObject* names) {
  return from_python([&] {
    const auto make = [&] { return expectations->plan_for_check(py::handle(values[1])); };
    const bool is_usual = PyVectorcall_NARGS(count) == 2 && names == nullptr;
    if (is_usual && is_sure_to_pass(values[0], values[1], make)) return Py_NewRef(values[0]);
    return interpret(function, values, count, names);
  });
}

PyObject* check_variable(PyObject* function, PyObject* const* values, size_t count, PyObject* names) {
  return from_python([&] {
    const auto make = [&] {
      return owned(Arguments{values + 1, 3, nullptr}.pass_to(expectations->plan_for_variable));
    };
    // An annotation that uses other variables may differ each time.
    const bool is_usual = PyVectorcall_NARGS(count) == 4 && names == nullptr && PyFunction_Check(values[1]) &&
                          PyFunction_GET_CLOSURE(values[1]) == nullptr;
    if (is_usual && is_sure_to_pass(values[0], PyFunction_GET_CODE(values[1]), make))
      return Py_NewRef(values[0]);
    return interpret(function, values, count, names);
  });
}

}  // namespace

void route_checks(const py::tuple& of_check, const py::tuple& of_variable, const char* state) {
  expectations = new Expectations{of_check[1], of_variable[1], interned(state)};
  set_route(of_check[0], check);
  set_route(of_variable[0], check_variable);
}

}  // namespace neuraltypes
