#include "pending.h"

#include "call.h"

namespace neuraltypes {
namespace {

// A call that holds what an ordinary one borrows from its caller.
struct Suspended {
  Suspended(py::handle checked_site, Plans& plans, const Arguments& given)
      : site(held(checked_site.ptr())),
        names(held(given.names)),
        values(given.first(given.positional + given.keywords())),
        arguments{PySequence_Fast_ITEMS(values.ptr()), given.positional, given.names},
        call(site, plans, arguments) {}

  const py::object site, names, values;
  const Arguments arguments;
  Call call;
};

// Any cycle through one passes through the coroutine that holds it, which the collector closes.
struct Pending {
  PyObject base;
  Suspended* suspended;  // Null once it has had its result.
};

PyTypeObject* pending_class = nullptr;

Suspended*& suspended_in(PyObject* self) { return reinterpret_cast<Pending*>(self)->suspended; }

PyObject* finish(PyObject* self, PyObject* result) {
  return from_python([&] {
    const std::unique_ptr<Suspended> suspended(std::exchange(suspended_in(self), nullptr));
    if (!suspended) throw std::logic_error("the call has had its result");
    suspended->call.finish(result);
    return Py_NewRef(result);
  });
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (const Suspended* suspended = suspended_in(self)) {
    Py_VISIT(suspended->site.ptr());
    Py_VISIT(suspended->names.ptr());
    Py_VISIT(suspended->values.ptr());
    Py_VISIT(suspended->call.plan_owner());
  }
  return 0;
}

void destroy(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete suspended_in(self);
  free_instance(self);
}

PyMethodDef methods[] = {{"finish", finish, METH_O, nullptr}, {}};

PyType_Slot slots[] = {{Py_tp_methods, methods},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {}};

PyType_Spec spec = {
    "neuraltypes._native.Pending", sizeof(Pending), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    slots};

}  // namespace

void make_pending_class() { pending_class = as_type(owned(PyType_FromSpec(&spec)).release()); }

py::object begin_call(py::handle site, Plans& plans, const Arguments& arguments) {
  auto suspended = std::make_unique<Suspended>(site, plans, arguments);
  if (!suspended->call.inputs_pass()) return {};
  py::object pending = owned(pending_class->tp_alloc(pending_class, 0));
  suspended_in(pending.ptr()) = suspended.release();
  return pending;
}

}  // namespace neuraltypes
