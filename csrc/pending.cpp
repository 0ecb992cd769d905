#include "pending.h"

#include "call.h"

namespace neuraltypes {
namespace {

// References of its own to the arguments of a vectorcall.
struct HeldArguments {
  explicit HeldArguments(const Arguments& given) : names(held(given.names)) {
    for (Py_ssize_t index = 0; index < given.positional + given.keywords(); ++index)
      values.push_back(Py_NewRef(given.values[index]));
    arguments = {values.begin(), given.positional, given.names};
  }
  ~HeldArguments() {
    for (PyObject* value : values) Py_DECREF(value);
  }

  const py::object names;
  SmallVector<PyObject*, 8> values;
  Arguments arguments;
};

// A call that holds what an ordinary one borrows from its caller.
struct HeapCall {
  HeapCall(py::handle checked_site, HeldPlan plan, const Arguments& arguments)
      : site(held(checked_site.ptr())), given(arguments), call(site, std::move(plan), given.arguments) {}

  // It is too large for the fast bins of an allocator, so the last block is kept. The GIL guards it.
  static inline void* spare = nullptr;
  static void* operator new(size_t size) {
    return spare ? std::exchange(spare, nullptr) : ::operator new(size);
  }
  static void operator delete(void* block) {
    if (void* older = std::exchange(spare, block)) ::operator delete(older);
  }

  const py::object site;
  const HeldArguments given;
  Call call;
  py::object python;  // Once it is set, the call is the Python walk's.
};

// Any cycle through one passes through the frame that holds it, which the collector clears.
struct Pending {
  PyObject base;
  HeapCall* heap;
};

PyTypeObject* pending_class = nullptr;

HeapCall& heap_of(PyObject* self) { return *reinterpret_cast<Pending*>(self)->heap; }

py::object python_twin(HeapCall& heap) {
  if (!heap.python) heap.python = heap.call.in_python();
  return heap.python;
}

PyObject* finish(PyObject* self, PyObject* result) {
  return from_python([&] {
    HeapCall& heap = heap_of(self);
    if (!heap.python && heap.call.result_passes(result)) return Py_NewRef(result);
    return python_twin(heap).attr("finish")(py::handle(result)).release().ptr();
  });
}

PyObject* passes(PyObject* self, PyObject* const* values, Py_ssize_t count) {
  return from_python([&] {
    if (count != 2) throw std::invalid_argument("passes() takes a plan and a value");
    const HeldPlan extra{held(values[0]), py::handle(values[0]).cast<const Plan*>()};
    return PyBool_FromLong(passes_in(self, extra, values[1]));
  });
}

PyObject* in_python(PyObject* self, PyObject*) {
  return from_python([&] { return python_twin(heap_of(self)).release().ptr(); });
}

PyObject* bound(PyObject* self, PyObject*) {
  return from_python([&] {
    HeapCall& heap = heap_of(self);
    return (heap.python ? heap.python.attr("bound")() : heap.call.walk().sizes().to_python()).release().ptr();
  });
}

PyObject* site(PyObject* self, void*) { return Py_NewRef(heap_of(self).site.ptr()); }

int traverse_pending(PyObject* self, visitproc visit, void* arg) {
  const HeapCall& heap = heap_of(self);
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(heap.site.ptr());
  Py_VISIT(heap.given.names.ptr());
  for (PyObject* value : heap.given.values) Py_VISIT(value);
  Py_VISIT(heap.python.ptr());
  Py_VISIT(heap.call.plan_owner());
  return 0;
}

void destroy_pending(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete &heap_of(self);
  free_instance(self);
}

PyMethodDef pending_methods[] = {{"finish", finish, METH_O, nullptr},
                                 {"passes", as_method(passes), METH_FASTCALL, nullptr},
                                 {"in_python", in_python, METH_NOARGS, nullptr},
                                 {"bound", bound, METH_NOARGS, nullptr},
                                 {}};

PyGetSetDef attributes[] = {{"site", site, nullptr, nullptr, nullptr}, {}};

PyType_Slot pending_slots[] = {{Py_tp_methods, pending_methods},
                               {Py_tp_getset, attributes},
                               {Py_tp_traverse, reinterpret_cast<void*>(traverse_pending)},
                               {Py_tp_dealloc, reinterpret_cast<void*>(destroy_pending)},
                               {}};

PyType_Spec pending_spec = {
    "neuraltypes._native.Pending", sizeof(Pending), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    pending_slots};

}  // namespace

void make_pending_class() { pending_class = as_type(owned(PyType_FromSpec(&pending_spec)).release()); }

py::object begin_call(py::handle site, HeldPlan plan, const Arguments& arguments, bool suspends) {
  auto heap = std::make_unique<HeapCall>(site, std::move(plan), arguments);
  if (!heap->call.walk().inputs_pass()) return {};
  if (suspends) heap->call.walk().suspend();
  py::object pending = owned(pending_class->tp_alloc(pending_class, 0));
  reinterpret_cast<Pending*>(pending.ptr())->heap = heap.release();
  return pending;
}

bool passes_in(PyObject* object, const HeldPlan& extra, PyObject* value) {
  if (!Py_IS_TYPE(object, pending_class) || heap_of(object).python) return false;
  return heap_of(object).call.walk().value_passes(*extra.plan, value);
}

}  // namespace neuraltypes
