#include "entry.h"

#include "call.h"
#include "pending.h"

namespace neuraltypes {
namespace {

// What the first call reads from the site. An entry that is being unpickled has no whole site yet.
struct Target {
  py::object function, python_call;
  Plans plans;
};

// Neither member is cleared before the entry dies, so a running call needs no reference of its own.
// Any cycle through an entry passes through a dict or a cell, which the collector clears.
struct Entry {
  PyObject base;
  PyObject* site;
  Target* target;
};

Entry& as_entry(PyObject* self) { return *reinterpret_cast<Entry*>(self); }

Target& read_site(Entry& entry) {
  const py::handle site = entry.site;
  std::unique_ptr<Target> target(new Target{site.attr("function"), runtime->python_call(site), Plans(site)});
  if (entry.target == nullptr) entry.target = target.release();  // Unless another thread was quicker.
  return *entry.target;
}

PyObject* checked_call(py::handle site, Target& target, const Arguments& arguments) {
  Call call(site, target.plans, arguments);
  if (!call.inputs_pass()) return arguments.pass_to(target.python_call);
  auto result = py::reinterpret_steal<py::object>(arguments.pass_to(target.function));
  if (result) call.finish(result.ptr());
  return result.release().ptr();
}

PyObject* call(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  return from_python([&] {
    Entry& entry = as_entry(self);
    const Arguments arguments{values, count, names};
    if (!runtime->is_on(runtime->checks)) {
      if (entry.target) return arguments.pass_to(entry.target->function);
      return arguments.pass_to(owned(PyObject_GetAttr(entry.site, runtime->function_name.ptr())));
    }
    Target& target = entry.target ? *entry.target : read_site(entry);
    if (!runtime->is_on(runtime->unobserved)) return arguments.pass_to(target.python_call);
    return checked_call(entry.site, target, arguments);
  });
}

PyObject* begin(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  return from_python([&] {
    Entry& entry = as_entry(self);
    const Arguments arguments{values, count, names};
    if (runtime->is_on(runtime->checks)) {
      Target& target = entry.target ? *entry.target : read_site(entry);
      if (py::object pending = begin_call(entry.site, target.plans, arguments))
        return pending.release().ptr();
    }
    return arguments.pass_to(runtime->python_begin(py::handle(entry.site)));
  });
}

PyObject* reduce(PyObject* self, PyObject*) {
  return Py_BuildValue("O(O)", runtime->entry_of.ptr(), as_entry(self).site);
}

PyObject* create(PyTypeObject* cls, PyObject* args, PyObject*) {
  PyObject* site = nullptr;
  if (!PyArg_ParseTuple(args, "O:Entry", &site)) return nullptr;
  PyObject* self = cls->tp_alloc(cls, 0);
  if (self != nullptr) as_entry(self).site = Py_NewRef(site);
  return self;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  const Entry& entry = as_entry(self);
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(entry.site);
  if (entry.target == nullptr) return 0;
  Py_VISIT(entry.target->function.ptr());
  Py_VISIT(entry.target->python_call.ptr());
  return entry.target->plans.traverse(visit, arg);
}

void destroy(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete as_entry(self).target;
  Py_XDECREF(as_entry(self).site);
  free_instance(self);
}

PyMethodDef methods[] = {
    {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL | METH_KEYWORDS,
     "call($self, /, *args, **kwargs)\n--\n\nCheck a call of the site's function, and make it."},
    {"begin", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(begin)),
     METH_FASTCALL | METH_KEYWORDS,
     "begin($self, /, *args, **kwargs)\n--\n\nCheck the arguments of a call that the caller will make and "
     "await."},
    {"__reduce__", reduce, METH_NOARGS, nullptr},
    {}};

PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_methods, methods},
                       {}};

PyType_Spec spec = {"neuraltypes._native.Entry", sizeof(Entry), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, slots};

}  // namespace

py::object make_entry_class() { return owned(PyType_FromSpec(&spec)); }

}  // namespace neuraltypes
