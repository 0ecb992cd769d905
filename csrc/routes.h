// Sends the calls of a Python function straight to C++, without a frame.
//
// The function stays an ordinary one for every tool that reads its code, so whatever takes a route must do
// just what that code does. It may always fall back on running the code.
#pragma once

#include "cpython.h"

namespace neuraltypes {

// How Python calls a function that has no route.
inline vectorcallfunc interpret = nullptr;

inline void set_route(py::handle function, vectorcallfunc route) {
  if (!PyFunction_Check(function.ptr())) throw py::type_error("expected a Python function");
  if (interpret == nullptr) interpret = PyVectorcall_Function(function.ptr());
  PyFunction_SetVectorcall(reinterpret_cast<PyFunctionObject*>(function.ptr()), route);
}

// Tells whether a tool is waiting for frames to start (PEP 523), as Dynamo is inside `torch.compile`.
inline bool frames_are_intercepted() {
  return _PyInterpreterState_GetEvalFrameFunc(PyThreadState_Get()->interp) != _PyEval_EvalFrameDefault;
}

}  // namespace neuraltypes
