// Sends the calls of a Python function straight to C++, without a frame.
//
// The function stays an ordinary one for every tool that reads its code, so whatever takes a route must do
// just what that code does. It may always fall back on running the code.
#pragma once

#include <algorithm>
#include <vector>

#include "cpython.h"

namespace neuraltypes {

// How Python calls a function that has no route.
inline vectorcallfunc interpret = nullptr;

// Never destroyed: static destructors run after the interpreter has gone.
inline auto& routes = *new std::vector<vectorcallfunc>();

// A route knows nothing of new code or new defaults, so a function that gets them runs its code again.
inline int drop_outdated_route(PyFunction_WatchEvent event, PyFunctionObject* function, PyObject*) {
  const bool outdates = event == PyFunction_EVENT_MODIFY_CODE || event == PyFunction_EVENT_MODIFY_DEFAULTS ||
                        event == PyFunction_EVENT_MODIFY_KWDEFAULTS;
  if (outdates && std::count(routes.begin(), routes.end(), function->vectorcall))
    PyFunction_SetVectorcall(function, interpret);
  return 0;
}

inline void set_route(py::handle function, vectorcallfunc route) {
  if (!PyFunction_Check(function.ptr())) throw py::type_error("expected a Python function");
  static const bool is_watching = PyFunction_AddWatcher(drop_outdated_route) >= 0;
  if (!is_watching) return PyErr_Clear();  // Others have taken all of the process's few watchers.
  if (interpret == nullptr) interpret = PyVectorcall_Function(function.ptr());
  if (!std::count(routes.begin(), routes.end(), route)) routes.push_back(route);
  PyFunction_SetVectorcall(reinterpret_cast<PyFunctionObject*>(function.ptr()), route);
}

// Tells whether a tool is waiting for frames to start (PEP 523), as Dynamo is inside `torch.compile`.
inline bool frames_are_intercepted() {
  return _PyInterpreterState_GetEvalFrameFunc(PyThreadState_Get()->interp) != _PyEval_EvalFrameDefault;
}

}  // namespace neuraltypes
